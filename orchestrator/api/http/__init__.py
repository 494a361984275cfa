"""The HTTP dialects share this listener, access control and way of streaming events."""
