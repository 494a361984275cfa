"""What the dialects need from a router: `Pools`, and the types that its calls take and give."""

from typing import Any, Protocol

import msgspec

from orchestrator.router.profile import Profile
from wire_protocol.errors import RequestError
from wire_protocol.outputs import Finish, PromptReport, Token
from wire_protocol.ranks import Role
from wire_protocol.request import TokenizedGenerateReqInput


class Route(msgspec.Struct, kw_only=True):
    """Where a choice ran, as users see it."""

    bootstrap_host: str | None = None
    bootstrap_port: int | None = None
    bootstrap_room: str | None = None
    prefill_worker: str | None = None
    prefill_dp_rank: int | None = None
    decode_worker: str | None = None
    decode_dp_rank: int | None = None
    transport: str | None = None
    transferred_tokens: int = 0
    handoff_ms: float | None = None
    attempts: int = 1
    preemptions: int = 0


class Listener(Protocol):
    """Takes a request's output, on the router's loop and never from inside `submit`.

    Any of its methods may stop or cancel the request's handle.
    """

    def on_prompt(self, report: PromptReport) -> None:
        """Takes the prompt's report before any token, and again if its cached tokens change."""

    def on_token(self, choice: int, token: Token | None, finish: Finish | None) -> None:
        """Takes each position of a choice once, in order. `token` is None if none was asked for."""

    def on_error(self, error: RequestError) -> None:
        """Takes an error that has ended every choice."""


class RequestHandle(Protocol):
    def stop(self, choice: int) -> None:
        """Ends one choice. The listener hears no more of it."""

    def cancel(self) -> None:
        """Ends every choice. It does nothing if they have ended already."""

    def route(self, choice: int) -> Route:
        """Returns where a choice ran, as the same object for as long as nothing in it changes."""


class Pools(Protocol):
    @property
    def context_length(self) -> int:
        """The most tokens, prompt plus output, that a sequence may have."""

    @property
    def ready(self) -> bool: ...

    def check(self, request: TokenizedGenerateReqInput) -> None:
        """Raises the `RequestError` that `submit` would, such as for a pin out of range."""

    def submit(self, request: TokenizedGenerateReqInput, listener: Listener) -> RequestHandle:
        """Starts a valid, normalized request. Its `rid` and `bootstrap_*` fields are replaced.

        One with `output_ids` carries on after them, and the listener hears only what follows.
        """

    def workers(self) -> list[dict[str, Any]]:
        """Returns the entries of `/workers`."""

    def rooms(self) -> list[dict[str, Any]]:
        """Returns the entries of `/rooms`."""

    def profile(self) -> Profile:
        """Returns the measured speed and size of a rank, for `twinpool plan`."""

    async def flush_cache(self) -> None:
        """Returns once every live rank has emptied its prefix cache, or raises a 503."""

    async def drain(self, worker: str) -> None:
        """Gives a group no more work, moves its streams elsewhere, and returns once it is empty."""

    def resume(self, worker: str) -> None: ...

    def set_role(self, worker: str, role: Role) -> None: ...
