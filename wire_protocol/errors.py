"""Errors whose messages are written for the user."""


class RequestError(Exception):
    """Ends one request. `status` is an HTTP status and `field` names the input at fault."""

    def __init__(self, message: str, field: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.message = message
        self.field = field
        self.status = status


class StartupError(Exception):
    """Stops the server from starting. The command line prints it as one line."""


class RankError(Exception):
    """Ends a rank and the processes that step with it, so that they restart together."""
