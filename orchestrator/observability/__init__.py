"""These show a router's work: metrics, traces, request ids and the page at `/`."""
