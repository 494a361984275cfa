"""Starts vLLM or SGLang in a group: each engine's command line, and the process that runs it."""
