"""Refuses what the sampler could not honour, before any worker sees it. No torch, no numba."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from engine_core.sampling.grammar_state import GrammarState, needs_grammar_state
from engine_core.sampling.grammar_text import outlines
from engine_core.sampling.grammars import CACHED_GRAMMARS, GrammarCompiler, grammar_fields
from engine_core.sampling.trial_compilation import MAX_MEBIBYTES, compiles_within
from engine_core.sampling.vocabulary import Vocabulary
from wire_protocol.config.limits import MAX_SCHEMA_BYTES
from wire_protocol.errors import RequestError
from wire_protocol.request import TokenizedGenerateReqInput

_QUICK_SECONDS = 0.25
_MAX_SECONDS = 5.0


@dataclass(slots=True)
class _Cost:
    """What trials have shown about the CPU seconds that a grammar takes to compile."""

    over: float = 0.0
    within: bool = False  # A trial has finished within its limit.


_Check = Callable[[TokenizedGenerateReqInput, threading.Event], bool | None]


class _Lane:
    """Threads for checks of one kind. A tenant's further checks wait outside their queue."""

    def __init__(self, name: str, threads: int, per_tenant: int) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._turns = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(per_tenant))

    async def run(
        self, check: _Check, request: TokenizedGenerateReqInput, abandoned: threading.Event
    ) -> bool | None:
        async with self._turns[request.tenant]:
            return await asyncio.wrap_future(self._threads.submit(check, request, abandoned))


class SamplingChecks:
    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._vocabulary = Vocabulary(folder, vocab_size, eos_token_ids)
        self._compiler = GrammarCompiler(self._vocabulary)
        self._cost = lru_cache(CACHED_GRAMMARS)(lambda field, text: _Cost())
        # A known grammar waits for no trial, and one that proves slow delays only other slow ones.
        self._known = _Lane("sampling-checks", threads=3, per_tenant=2)
        self._new = _Lane("new-grammars", threads=3, per_tenant=2)
        self._slow = _Lane("slow-grammars", threads=1, per_tenant=1)

    @staticmethod
    def is_needed(request: TokenizedGenerateReqInput) -> bool:
        """Returns False for most requests, which can then skip the trip to a thread."""
        return needs_grammar_state(request) or bool(request.sampling_params.custom_params)

    async def check(self, request: TokenizedGenerateReqInput) -> None:
        """Raises `RequestError` naming the field at fault. Cancelling it stops the work.

        Lenient schemas that cost too much are replaced in the request by their outlines.
        """
        if request.sampling_params.custom_params and not request.custom_logit_processor:
            raise RequestError("custom_params needs a custom_logit_processor.", "custom_params")
        lane, abandoned = self._known if self._is_known(request) else self._new, threading.Event()
        try:
            if not await lane.run(self._check_if_quick, request, abandoned):
                await self._slow.run(self._check_slowly, request, abandoned)
        finally:
            abandoned.set()

    def _is_known(self, request: TokenizedGenerateReqInput) -> bool:
        params = request.sampling_params
        texts = {field: getattr(params, field) for field in grammar_fields(params)}
        return all(
            len(text) <= MAX_SCHEMA_BYTES and self._cost(field, text).within
            for field, text in texts.items()
        )

    def _check_if_quick(
        self, request: TokenizedGenerateReqInput, abandoned: threading.Event
    ) -> bool:
        params = request.sampling_params
        for field in grammar_fields(params):
            if not self._fits(_QUICK_SECONDS, field, getattr(params, field), abandoned):
                return False
        GrammarState(request, [], self._vocabulary, self._compiler)
        return True

    def _check_slowly(self, request: TokenizedGenerateReqInput, abandoned: threading.Event) -> None:
        params = request.sampling_params
        for field in grammar_fields(params):
            text = getattr(params, field)
            if not self._fits(_MAX_SECONDS, field, text, abandoned):
                setattr(params, field, self._affordable_outline(field, text, abandoned))
        GrammarState(request, [], self._vocabulary, self._compiler)

    def _affordable_outline(self, field: str, text: str, abandoned: threading.Event) -> str:
        for outline in outlines(field, text):
            if self._fits(_MAX_SECONDS, field, outline, abandoned):
                return outline
        limits = f"{_MAX_SECONDS:g} s of CPU or {MAX_MEBIBYTES} MiB"
        raise RequestError(f"Cannot follow {field}: compiling it takes over {limits}.", field)

    def _fits(self, seconds: float, field: str, text: str, abandoned: threading.Event) -> bool:
        if len(text) > MAX_SCHEMA_BYTES:
            return True  # The compiler refuses it unread.
        cost = self._cost(field, text)
        if seconds > cost.over and not cost.within:
            cost.within = compiles_within(seconds, self._vocabulary, field, text, abandoned)
            cost.over = cost.over if cost.within else seconds
        return seconds > cost.over
