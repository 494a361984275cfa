"""This backend drives stock SGLang servers."""
