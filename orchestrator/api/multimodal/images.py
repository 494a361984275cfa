"""Turns images, and a prompt that marks their places, into ids and `multimodal_inputs`."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from engine_core.config.inputs import CHANNELS, VisionConfig
from engine_core.inputs.tiles import tiles_in
from orchestrator import tenants
from orchestrator.api.errors import check_size, invalid
from orchestrator.api.multimodal.sources import Sources
from orchestrator.api.multimodal.tiling import Tiled, cut_into_tiles
from orchestrator.text.chat import ImageInput
from orchestrator.text.tokenizer import Tokenizer
from wire_protocol.config import limits
from wire_protocol.errors import RequestError
from wire_protocol.request import (
    MultimodalInputs,
    MultimodalItem,
    TokenizedGenerateReqInput,
    WireTensor,
)

_FENCE, _OVERVIEW = "<fake_token_around_image>", "<global-img>"


class ImageReader:
    def __init__(
        self,
        config: VisionConfig,
        tokenizer: Tokenizer,
        hosts: Iterable[str],
        running: Callable[[], Iterable[TokenizedGenerateReqInput]],
    ) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._sources = Sources(hosts)
        self._running = running
        self._marker = tokenizer.piece(config.image_token_id)
        # Images are decoded one at a time, as a large one takes hundreds of megabytes.
        self._turn = asyncio.Lock()
        self._decoder = ThreadPoolExecutor(1, "images")
        self._tiles_being_read = Counter[str]()  # by tenant

    async def attach(
        self,
        request: TokenizedGenerateReqInput,
        prompt: list[int],
        images: Sequence[ImageInput],
        field: str,
        most_tiles: int,
    ) -> TokenizedGenerateReqInput:
        """Returns a copy of `request` in which each marker in `prompt` has become an image."""
        marker_id = self._config.image_token_id
        places = [place for place, token in enumerate(prompt) if token == marker_id]
        if len(places) != len(images):
            problem = f"has {len(images)} image(s), but the prompt has {self._marker}"
            raise invalid(field, f"{problem} {len(places)} time(s). It marks each image's place")

        ids, items = prompt[: places[0]], []
        all_tiled = await self._read_all(images, field, most_tiles)
        for tiled, place, end in zip(all_tiled, places, [*places[1:], len(prompt)], strict=True):
            layout = await self._tokenizer.encode(self._layout(tiled), add_special_tokens=False)
            items.append(self._item(tiled, layout, len(ids)))
            ids += layout + prompt[place + 1 : end]
        inputs = MultimodalInputs(mm_items=items)
        return replace(request, input_text=None, input_ids=ids, multimodal_inputs=inputs)

    async def _read_all(
        self, images: Sequence[ImageInput], field: str, most_tiles: int
    ) -> list[Tiled]:
        loop = asyncio.get_running_loop()
        all_tiled, tiles, tenant = [], 0, tenants.current()
        try:
            for url, close_ups in images:
                content = await self._sources.read(url, field)
                async with self._turn:
                    self._check_room(tenant)
                    tiled = await loop.run_in_executor(
                        self._decoder, cut_into_tiles, content, self._config, close_ups, field
                    )
                all_tiled.append(tiled)
                tiles += tiled.tiles
                self._tiles_being_read[tenant.name] += tiled.tiles
                check_size(field, tiles, most_tiles, "or more tiles of images")
        finally:
            self._tiles_being_read[tenant.name] -= tiles
        return all_tiled

    def _check_room(self, tenant: tenants.Tenant) -> None:
        """Bounds the tiles of open requests, as a few bytes of image can become megabytes."""
        held = self._tiles_being_read.copy()
        for request in self._running():
            held[request.tenant] += len(tiles_in(request))
        total, own = held.total() + 1, held[tenant.name] + 1
        if tenants.is_over(limits.MAX_OPEN_TILES, total, lambda: own, tenant.among):
            raise RequestError("Too many images are waiting. Try again soon.", status=429)

    def _layout(self, tiled: Tiled) -> str:
        tile = self._marker * self._config.tile_tokens
        lines = [
            "".join(
                f"{_FENCE}<row_{row}_col_{column + 1}>{tile}" for column in range(tiled.columns)
            )
            for row in range(1, tiled.rows + 1)
        ]
        close_ups = "\n".join(lines) + "\n\n" if lines else ""
        return f"{close_ups}{_FENCE}{_OVERVIEW}{tile}{_FENCE}"

    def _item(self, tiled: Tiled, layout: list[int], start: int) -> MultimodalItem:
        config = self._config
        positions = [at for at, token in enumerate(layout, start) if token == config.image_token_id]
        offsets = [(at, at + config.tile_tokens - 1) for at in positions[:: config.tile_tokens]]
        shape = [tiled.tiles, CHANNELS, config.tile_edge, config.tile_edge]
        return MultimodalItem(offsets=offsets, feature=WireTensor("uint8", shape, tiled.pixels))
