"""Tokenizes passages in small steps, with a turn for the running streams between them."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Any

from orchestrator.api.vertex.request import Passage
from orchestrator.text.tokenizer import Tokenizer

_SLICE_TOKENS = 2048
_SLICE_CHARS = 1 << 16


async def tokenized(
    tokenizer: Tokenizer, passages: Sequence[Passage]
) -> AsyncIterator[tuple[Passage, list[int]]]:
    for passage in passages:
        yield passage, await tokenizer.encode(passage.text, passage.is_instance)
        await asyncio.sleep(0)


async def slices(ids: list[int]) -> AsyncIterator[list[int]]:
    """Yields slices between turns of the loop. With a thread, the loop would wait for the GIL."""
    for start in range(0, len(ids), _SLICE_TOKENS):
        yield ids[start : start + _SLICE_TOKENS]
        await asyncio.sleep(0)


async def count_tokens(tokenizer: Tokenizer, passages: Sequence[Passage]) -> dict[str, Any]:
    """Returns the fields of a `CountTokensResponse`, by their JSON names."""
    tokens = billable = 0
    async for passage, ids in tokenized(tokenizer, passages):
        tokens += len(ids)
        for start in range(0, len(passage.text), _SLICE_CHARS):
            # Google does not bill for whitespace.
            billable += sum(map(len, passage.text[start : start + _SLICE_CHARS].split()))
            await asyncio.sleep(0)
    return {
        "totalTokens": tokens,
        "totalBillableCharacters": billable,
        "promptTokensDetails": [{"modality": "TEXT", "tokenCount": tokens}],
    }
