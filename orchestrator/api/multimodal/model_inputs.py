"""Refuses the inputs that a model does not take, and gets the others ready for its workers."""

import asyncio
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

import msgspec

from engine_core.config.inputs import NEEDS_VISION_EXTRA, HookConfig, VisionConfig
from engine_core.inputs.tiles import tiles_in
from orchestrator.api.errors import check_free_form, check_size, invalid
from orchestrator.api.multimodal.payload import normalize_images
from orchestrator.text.chat import ImageInput
from orchestrator.text.tokenizer import Tokenizer
from wire_protocol.config import limits
from wire_protocol.errors import RequestError, StartupError
from wire_protocol.request import TokenizedGenerateReqInput

if TYPE_CHECKING:
    from orchestrator.api.multimodal.images import ImageReader

_INT32 = 2**31


def text_only(field: str) -> RequestError:
    return invalid(field, "has an image, but this model takes only text")


class InputsConfig(Protocol):
    @property
    def vocab_size(self) -> int: ...
    @property
    def max_positions(self) -> int: ...
    @property
    def vision(self) -> VisionConfig | None: ...
    @property
    def input_hook(self) -> HookConfig | None: ...


class ModelInputs:
    def __init__(
        self,
        config: InputsConfig,
        tokenizer: Tokenizer,
        image_hosts: Sequence[str],
        running: Callable[[], Iterable[TokenizedGenerateReqInput]],
    ) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._reader: ImageReader | None = None
        if config.vision:
            try:
                from orchestrator.api.multimodal import images
            except ModuleNotFoundError as error:
                raise StartupError(NEEDS_VISION_EXTRA) from error
            self._reader = images.ImageReader(config.vision, tokenizer, image_hosts, running)
        elif image_hosts:
            raise StartupError("--image-hosts is set, but this model takes no images.")

    async def with_images(
        self,
        batch: Sequence[tuple[TokenizedGenerateReqInput, Sequence[ImageInput]]],
        field: str,
        add_special_tokens: bool = True,
    ) -> list[TokenizedGenerateReqInput]:
        """Returns the raw requests of one body, each with its images as `multimodal_inputs`."""
        count = sum(len(images) for _, images in batch)
        check_size(field, count, limits.MAX_IMAGES, "images")
        requests, tiles_left = [], limits.MAX_TILES
        for request, images in batch:
            if images:
                if not self._reader:
                    raise text_only(field)
                prompt = await self._marked_prompt(request, field, add_special_tokens)
                request = await self._reader.attach(request, prompt, images, field, tiles_left)
                tiles_left -= len(tiles_in(request))
            requests.append(request)
        return requests

    async def normalize(self, request: TokenizedGenerateReqInput) -> None:
        """Checks a tokenized request's other inputs, and adds them to its `input_digests`."""
        config = self._config
        if request.multimodal_inputs and request.multimodal_inputs.mm_items:
            if not config.vision:
                raise text_only("multimodal_inputs")
            if request.input_embeds is not None:
                raise invalid("multimodal_inputs", "cannot be combined with input_embeds")
            await asyncio.to_thread(normalize_images, request, config.vision, config.vocab_size)
        else:
            request.multimodal_inputs = None

        unpadded, request.input_ids_unpadded = request.input_ids_unpadded, None
        if unpadded is not None and unpadded != request.input_ids:
            raise invalid("input_ids_unpadded", "must equal input_ids, except at images' offsets")
        if request.input_multi_ids is not None or request.input_extra_infos is not None:
            await asyncio.to_thread(self._check_hook_inputs, request)

    async def _marked_prompt(
        self, request: TokenizedGenerateReqInput, field: str, add_special_tokens: bool
    ) -> list[int]:
        for other in ("multimodal_inputs", "input_ids_unpadded", "input_embeds"):
            if getattr(request, other) is not None:
                raise invalid(field, f"cannot be combined with {other}")
        if request.input_ids is not None:
            check_size("input_ids", len(request.input_ids), self._config.max_positions, "tokens")
            return request.input_ids
        text = request.input_text or ""
        check_size("input_ids", len(text), limits.MAX_TEXT_CHARS, "characters")
        return await self._tokenizer.encode(text, add_special_tokens)

    def _check_hook_inputs(self, request: TokenizedGenerateReqInput) -> None:
        hook = self._config.input_hook
        for field in ("input_multi_ids", "input_extra_infos"):
            if getattr(request, field) and not (hook and field in hook.takes):
                raise invalid(field, "is not an input that this model takes")
        streams, infos = request.input_multi_ids or [], request.input_extra_infos or []
        check_size("input_multi_ids", sum(map(len, streams)), limits.MAX_MULTI_IDS, "ids")
        if not all(-_INT32 <= token < _INT32 for stream in streams for token in stream):
            raise invalid("input_multi_ids", "has an id that does not fit in 32 bits")
        check_free_form("input_extra_infos", infos, is_sent=True)
        if streams or infos:
            # A hook may read any part of them for any position, so they shape all of the KV.
            encoded = msgspec.msgpack.encode([streams, infos])
            digest = hashlib.blake2b(encoded, digest_size=32, person=b"hook").digest()
            request.input_digests.append((0, digest))
