"""Works out, on the host, where a step's rows are in the KV pool."""

from dataclasses import dataclass

from torch import Tensor

from engine_core.batch import PAGE_TOKENS
from engine_core.ops.interface import Segment
from engine_core.ops.rope import Rotations
from engine_core.ops.transfers import upload_indices


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    sequences: list[tuple[list[int], int, int]]  # Each is a segment, with its pages for its table.
    owners: list[int]  # Each row has the index of its segment.
    slots: Tensor  # For each row and cache group, this has page * PAGE_TOKENS + its place there.
    rotations: Tensor  # Each row has what `Rotations.at` gives for its position.
    overflowed: Tensor  # A row has 1 once it has stored a value that the pool cannot hold.


def locate_rows(
    segments: list[Segment],
    rewinds: Tensor | None,
    page_tables: dict[int, list[int]],
    groups: int,
    rotations: Rotations,
) -> AttentionMetadata:
    sequences = []
    owners: list[int] = []
    positions: list[int] = []
    slots: list[int] = []
    for index, (table, start, end) in enumerate(segments):
        back = 0 if rewinds is None else int(rewinds[len(owners)])
        start, end = start - back, end - back
        pages = page_tables[table][: -(-end // PAGE_TOKENS) * groups]
        sequences.append((pages, start, end))
        owners += [index] * (end - start)
        positions += range(start, end)
        slots += (
            pages[p // PAGE_TOKENS * groups + group] * PAGE_TOKENS + p % PAGE_TOKENS
            for p in range(start, end)
            for group in range(groups)
        )
    places, own = (upload_indices(x, rotations.frequencies.device) for x in (slots, positions))
    return AttentionMetadata(sequences, owners, places, rotations.at(own), own.new_zeros(len(own)))
