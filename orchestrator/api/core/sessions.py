"""Sessions: trees of token histories that later requests continue.

They live here and not in a worker, so they outlive any worker. Their KV is reused as any prompt's
is, through the prefix cache.
"""

import asyncio
import secrets
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from orchestrator import tenants
from orchestrator.api.core.expiring import ExpiringStore
from orchestrator.api.core.generation import Generation
from orchestrator.api.errors import check_size, invalid
from wire_protocol.config import limits
from wire_protocol.errors import RequestError
from wire_protocol.request import SessionParams, TokenizedGenerateReqInput

# A history is only token ids, so it cannot hold these inputs.
_OTHER_INPUTS = (
    *("input_embeds", "multimodal_inputs", "input_ids_unpadded"),
    *("input_multi_ids", "input_extra_infos"),
)
_TURN_OVERHEAD_TOKENS = 128  # the memory of a turn's record, in tokens


@dataclass(slots=True, eq=False)
class _Turn:
    """One request. Its history is the first `kept` tokens of its parent's, then its own."""

    rid: str
    parent: "_Turn | None"
    kept: int
    tokens: "array[int]"  # its input, and its output once it has ended
    running: Generation | None

    @property
    def size(self) -> int:
        return len(self.tokens) + len(self.rid) + _TURN_OVERHEAD_TOKENS

    def history(self) -> list[int]:
        line: list[_Turn] = [self]
        while parent := line[-1].parent:
            line.append(parent)
        ids: list[int] = []
        for turn in reversed(line):
            ids[turn.kept :] = turn.tokens
        return ids + _output_ids(self.running) if self.running else ids


@dataclass(slots=True)
class _Session:
    turns: dict[str, _Turn] = field(default_factory=dict)  # each after its parent
    size: int = 0

    def add(self, turn: _Turn) -> None:
        self.turns[turn.rid] = turn
        self.size += turn.size

    def remove(self, turn: _Turn) -> None:
        del self.turns[turn.rid]
        self.size -= turn.size

    def descendants(self, ancestor: _Turn | None) -> set[_Turn]:
        """Returns the turns that descend from `ancestor`, or all of them for None."""
        found: set[_Turn] = set()
        for turn in self.turns.values():
            if turn.parent is ancestor or turn.parent in found:
                found.add(turn)
        return found


class Sessions:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._open: ExpiringStore[_Session] = ExpiringStore(
            "sessions", limits.MAX_SESSIONS, limits.SESSION_IDLE_SECONDS, clock
        )

    def open(self, session_id: str | None) -> str:
        session_id = session_id or secrets.token_hex(16)
        check_size("session_id", len(session_id), limits.MAX_NAME_CHARS, "characters")
        if self._open.get(session_id):
            raise invalid("session_id", "is open already")
        self._open.add(session_id, _Session())
        return session_id

    def close(self, session_id: str) -> bool:
        """Returns whether the session was open. Its running requests go on to their end."""
        return self._open.pop(session_id) is not None

    def context(self, request: TokenizedGenerateReqInput) -> list[int]:
        """Returns the tokens that go before the request's own, and sets `offset` to their count."""
        params = request.session_params
        if params is None or params == SessionParams():
            request.session_params = None
            return []
        for name in _OTHER_INPUTS:
            if getattr(request, name) is not None:
                raise invalid("session_params", f"cannot be combined with {name}")
        if request.sampling_params.n > 1:
            raise invalid("n", "must be 1 in a session, where each request has one continuation")
        _, parent = self._find(params)
        history = parent.history() if parent else []
        if (params.offset or 0) > len(history):
            raise invalid("session_params.offset", f"is past the history's {len(history)} tokens")
        history = history[: params.offset or None]
        request.session_params = replace(params, offset=len(history))
        return history

    def begin(self, generation: Generation) -> None:
        """Records a request that has been through `context`, and drops what it replaces."""
        params, prompt = generation.request.session_params, generation.request.input_ids or []
        if params is None:
            return
        session, parent = self._find(params)
        kept = params.offset or 0
        if parent and parent.history()[:kept] != prompt[:kept]:
            raise invalid("session_params.rid", "was replaced while this request was being read")
        replaced = session.descendants(parent) if params.replace else set()
        if generation.rid in session.turns and session.turns[generation.rid] not in replaced:
            raise invalid("rid", "is in this session already")
        turn = _Turn(generation.rid, parent, kept, array("i", prompt[kept:]), generation)
        self._check_room(session, turn, replaced)

        for other in (*replaced, parent):
            if other and other.running:
                message = "Replaced by a later request of its session"
                asyncio.get_running_loop().call_soon(other.running.abort, message)
        for other in replaced:
            session.remove(other)
        session.add(turn)

    def end(self, generation: Generation) -> None:
        params = generation.request.session_params
        session = self._open.get(params.id or "", generation.request.tenant) if params else None
        turn = session.turns.get(generation.rid) if session else None
        if not session or not turn or turn.running is not generation:
            return
        turn.running = None
        output = _output_ids(generation)
        if output or generation.choices[0].ending or session.descendants(turn):
            turn.tokens.extend(output)
            session.size += len(output)
        else:  # It failed before any output, so the client may try the same `rid` again.
            session.remove(turn)

    def _find(self, params: SessionParams) -> tuple[_Session, _Turn | None]:
        session = self._open.get(params.id or "")
        if session is None:
            raise invalid("session_params.id", "is not an open session. It may have expired")
        if params.rid is None:
            return session, None
        parent = session.turns.get(params.rid)
        if parent is None:
            raise invalid("session_params.rid", "is not a request of this session")
        if parent.running and not params.replace:
            raise invalid("session_params.rid", "is still running. Wait for it, or set replace")
        return session, parent

    def _check_room(self, session: _Session, turn: _Turn, replaced: set[_Turn]) -> None:
        if len(session.turns) - len(replaced) >= limits.MAX_SESSION_TURNS:
            problem = f"names a session that has its limit of {limits.MAX_SESSION_TURNS} requests"
            raise invalid("session_params.id", problem)
        added = turn.size - sum(other.size for other in replaced)
        if tenants.is_over(
            limits.MAX_SESSION_TOKENS,
            added + sum(other.size for other in self._open.values(of_all_tenants=True)),
            lambda: added + sum(other.size for other in self._open.values()),
            tenants.current().among,
        ):
            problem = f"Sessions hold their limit of {limits.MAX_SESSION_TOKENS} tokens. Close one."
            raise RequestError(problem, "session_params", 429)


def _output_ids(generation: Generation) -> list[int]:
    return [token.id for token in generation.choices[0].tokens]
