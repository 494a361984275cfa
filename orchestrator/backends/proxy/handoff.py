"""One attempt at one part of a request, as each engine's protocol is given it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.backends.proxy.fleet import Rank
from orchestrator.backends.proxy.upstream import Json, Receive, Upstream
from orchestrator.router.contract import Route


class Pins(NamedTuple):
    prefill: int | None = None
    decode: int | None = None


@dataclass(frozen=True)
class Handoff:
    upstream: Upstream
    body: Json  # with nothing left that places it
    pins: Pins
    prefill: Rank
    decode: Rank
    route: Route
    on_prefilled: Callable[[Any], None]  # takes the prefill worker's answer
    receive: Receive  # takes what the client is to get


def unstreamed(body: Json) -> Json:
    """Then the status of the prefill leg tells whether it worked, and its answer can be read."""
    return {key: value for key, value in body.items() if key != "stream_options"} | {
        "stream": False
    }


def scores_echo(body: Json) -> bool:
    """Whether a completion asks for its prompt's logprobs."""
    return "prompt" in body and bool(body.get("echo")) and body.get("logprobs") is not None
