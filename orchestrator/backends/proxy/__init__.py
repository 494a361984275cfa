"""Fronts stock SGLang or vLLM workers over HTTP, and leaves the dialects to them."""
