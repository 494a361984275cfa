"""This backend drives stock vLLM servers."""
