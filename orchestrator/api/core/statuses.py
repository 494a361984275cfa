"""Google's canonical names for errors, which gRPC and Vertex's REST API share."""

from wire_protocol.errors import RequestError

_NAMES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    408: "DEADLINE_EXCEEDED",
    409: "ABORTED",
    412: "FAILED_PRECONDITION",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def status_name(error: RequestError) -> str:
    return _NAMES.get(error.status, "INTERNAL" if error.status >= 500 else "INVALID_ARGUMENT")
