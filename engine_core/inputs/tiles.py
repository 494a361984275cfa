"""Where a request's images lie. Free of torch.

The router gives workers one item for each tile, in order, with one range of positions each.
"""

import sys
from typing import NamedTuple

from engine_core.batch import Span
from wire_protocol.request import TokenizedGenerateReqInput, WireTensor


class ImageTile(NamedTuple):
    start: int
    end: int
    pixels: WireTensor  # [channels, edge, edge]: bytes, or floats that are already normalized


def tiles_in(
    request: TokenizedGenerateReqInput, start: int = 0, end: int = sys.maxsize
) -> list[ImageTile]:
    """Finds the request's tiles that overlap the positions `start:end`."""
    if not request.multimodal_inputs or start >= len(request.input_ids or ()):
        return []
    return [
        ImageTile(first, last + 1, item.feature)
        for item in request.multimodal_inputs.mm_items
        for first, last in item.offsets or ()
        if item.feature and first < end and start <= last
    ]


def has_tile(span: Span) -> bool:
    return bool(tiles_in(span.sequence.request, span.start, span.end))
