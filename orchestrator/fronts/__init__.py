"""`--routers N`: front processes share the HTTP port, and one hub keeps all of the state.

A front parses, tokenizes, detokenizes and writes. It submits to the hub's router over a socket
pair, and relays to the hub's own HTTP application whatever reads or changes other state. So the hub
runs the same code as a lone router does, and nothing is kept twice.
"""
