"""SGLang's native `/generate`, which exposes every field of the internal request."""
