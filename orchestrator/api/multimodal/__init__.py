"""Reads and checks what a request gives its model besides token ids."""
