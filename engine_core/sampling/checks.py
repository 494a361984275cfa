"""Refuses what the sampler could not honour, before any worker sees it. No torch, no numba."""

from functools import lru_cache
from pathlib import Path

from engine_core.sampling.grammars import (
    CACHED_GRAMMARS,
    GrammarCompiler,
    grammar_fields,
)
from engine_core.sampling.guide import Guide, needs_guide
from engine_core.sampling.trial import LONGEST_UNTRIED, refuse_if_costly
from engine_core.sampling.vocabulary import Vocabulary
from wire_protocol.errors import RequestError
from wire_protocol.limits import MAX_SCHEMA_BYTES
from wire_protocol.request import TokenizedGenerateReqInput


class SamplingChecks:
    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._vocabulary = Vocabulary(folder, vocab_size, eos_token_ids)
        self._compiler = GrammarCompiler(self._vocabulary)
        self._refuse_if_costly = lru_cache(CACHED_GRAMMARS)(refuse_if_costly)

    @staticmethod
    def is_needed(request: TokenizedGenerateReqInput) -> bool:
        """False for most requests, which can skip the trip to a thread."""
        return needs_guide(request) or bool(request.sampling_params.custom_params)

    def check(self, request: TokenizedGenerateReqInput) -> None:
        """Raise `RequestError` naming the field at fault. It can be slow: call it in a thread."""
        params = request.sampling_params
        if params.custom_params and not request.custom_logit_processor:
            raise RequestError("custom_params needs a custom_logit_processor.", "custom_params")
        for field in grammar_fields(params):
            if LONGEST_UNTRIED < len(text := getattr(params, field)) <= MAX_SCHEMA_BYTES:
                self._refuse_if_costly(self._vocabulary, field, text)
        if needs_guide(request):
            Guide(request, [], self._vocabulary, self._compiler)
