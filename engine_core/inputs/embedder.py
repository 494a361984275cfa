"""The embeddings of a step's spans, from whatever their requests hold."""

import torch
from torch import Tensor

from engine_core.batch import Span, SpanResult
from engine_core.config.model import ModelConfig
from engine_core.inputs.hook import InputHook
from engine_core.inputs.tiles import tiles_in
from engine_core.inputs.tower import VisionTower
from engine_core.loading.weights import Checkpoint
from engine_core.models.decoder import Decoder, DeviceTokens
from wire_protocol.errors import RequestError


class Embedder:
    """The tower and the hook run on the device, and in the type, of the decoder's embeddings."""

    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, decoder: Decoder) -> None:
        self._look_up = look_up = decoder.embed
        self._tower = self._hook = None
        if config.vision:
            self._tower = VisionTower(config.vision, config.hidden_size, checkpoint, look_up([0]))
        if config.input_hook:
            self._hook = InputHook(config.input_hook, config.hidden_size, checkpoint, look_up([0]))

    def embed(
        self, work: list[tuple[Span, SpanResult]], threads: int, on_device: DeviceTokens | None
    ) -> Tensor:
        """Returns a row for each position. A span with a refused input gets an error result."""
        token_ids: list[int] = []
        special = []  # These spans hold more than tokens.
        for span, result in work:
            sequence, first_row = span.sequence, len(token_ids)
            token_ids += [0] if span.awaits_token else sequence.tokens[span.start : span.end]
            token_ids += span.draft
            if sequence.request.input_embeds or sequence.request.multimodal_inputs or self._hook:
                special.append((span, result, slice(first_row, len(token_ids))))
        x = self._look_up(token_ids, on_device)
        for span, result, own in special:
            rows, request = x[own], span.sequence.request
            if vectors := (request.input_embeds or [])[span.start : span.end]:
                rows[: len(vectors)] = torch.tensor(vectors)
            if self._tower:
                _place_tiles(rows, span, self._tower, threads)
            if self._hook:
                try:
                    rows[:] = self._hook.apply(rows, span)
                except RequestError as error:
                    result.error = error
        return x


def _place_tiles(rows: Tensor, span: Span, tower: VisionTower, threads: int) -> None:
    derived = span.sequence.derived
    for tile in tiles_in(span.sequence.request, span.start, span.end):
        # A chunk may end inside a tile, so the latest tile's rows are kept for the next chunk.
        kept_start, encoded = derived.get("tile", (None, None))
        if kept_start != tile.start:
            encoded = tower.encode(tile.pixels, threads)
            derived["tile"] = tile.start, encoded
        first, end = max(tile.start, span.start), min(tile.end, span.end)
        rows[first - span.start : end - span.start] = encoded[first - tile.start : end - tile.start]
