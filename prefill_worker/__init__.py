"""The prefill phase: admission, queue order, chunking, and the source's half of a handoff."""
