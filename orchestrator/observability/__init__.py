"""What a router shows of its work: metrics, traces, request ids and the page at `/`."""
