"""Refuses what the sampler could not honour, before any worker sees it. No torch, no numba."""

from pathlib import Path

from wire_protocol.request import TokenizedGenerateReqInput


class SamplingChecks:
    def __init__(self, folder: Path, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._vocab_size = vocab_size

    def check(self, request: TokenizedGenerateReqInput) -> None:
        """Raise `RequestError` naming the field at fault. It can be slow: call it in a thread."""
