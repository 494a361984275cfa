"""The prefill phase: admission, queue order and chunking."""
