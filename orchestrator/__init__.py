"""The router and the command line."""
