"""What differs between engines in passing a request through a prefill and a decode worker."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from orchestrator.api.core.fields import Fields
from orchestrator.backends.proxy.upstream import Json, Receive, Upstream
from orchestrator.backends.proxy.worker import HttpWorker
from orchestrator.router.contract import Route
from orchestrator.router.policy.pins import Pins


@dataclass(frozen=True)
class HttpHandoff:
    """One attempt at one part of a client's request, which the router has placed."""

    upstream: Upstream
    body: Json  # The client's own placement fields have been removed.
    prefill: HttpWorker
    decode: HttpWorker
    dp_ranks: Pins
    route: Route
    on_prefilled: Callable[[Any], None]  # This takes the prefill worker's answer.
    receive: Receive  # This takes each answer or event that the client is to get.


class HandoffProtocol(ABC):
    # If true, the router chooses the DP ranks. Otherwise it passes on the client's pins unchecked.
    reports_dp_size: bool
    # If true, one handoff can serve a batch of prompts. It never serves more than one sample.
    hands_off_batches: ClassVar[bool]

    @abstractmethod
    async def hand_off(self, handoff: HttpHandoff) -> None:
        """Runs both legs to their end. If it raises or is cancelled, it leaves no call open."""

    @abstractmethod
    def tenant_fields(self, body: Fields, tenant: str) -> Json:
        """Returns the body's cache salts and request ids, each `prefixed` with the tenant's name.

        The engine sees only the router's key, so nothing else keeps tenants apart there.
        """

    async def confirm_handoff(self, handoff: HttpHandoff, prefilled: Any) -> None:
        """Raises a `RequestError` if a trial handoff was answered, although no KV moved."""
        return

    def check_body(self, body: Json) -> None:  # noqa: B027 (optional)
        """Raises a `RequestError` for a client's field that would harm a worker."""

    def runs_whole(self, body: Json) -> bool:
        """Whether the request cannot be handed off, so that a decode worker runs both phases."""
        return False


def prefixed(tenant: str, given: str | list[str] | None) -> Any:
    """An empty list counts as no value, or it would leave the tenant's requests with no salt."""
    if given and isinstance(given, list):
        return [f"{tenant}-{each}" for each in given]
    return f"{tenant}-{given or ''}"


def unstreamed(body: Json) -> Json:
    """Turns streaming off, so that the status of a prefill leg tells whether it worked."""
    return {key: body[key] for key in body if key != "stream_options"} | {"stream": False}


def scores_echo(body: Json) -> bool:
    """Whether a completion asks for its prompt's logprobs."""
    return "prompt" in body and bool(body.get("echo")) and body.get("logprobs") is not None
