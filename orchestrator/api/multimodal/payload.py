"""Checks `multimodal_inputs`, and puts it in the form that workers read: one item for each tile."""

import base64
import hashlib
import math
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec.msgpack import Ext

from engine_core.config.inputs import CHANNELS, VisionConfig
from engine_core.inputs.tiles import ImageTile
from orchestrator.api.errors import check_size, invalid
from wire_protocol.config import limits
from wire_protocol.errors import RequestError
from wire_protocol.request import (
    MultimodalInputs,
    MultimodalItem,
    TokenizedGenerateReqInput,
    WireTensor,
)

FIELD = "multimodal_inputs"
_IMAGE_MODALITY = 1
RAW_BYTES = 3  # the msgpack extension type of a tensor's data
_ITEM_BYTES = {"uint8": 1, "float16": 2, "bfloat16": 2, "float32": 4}
_LARGEST_VALUE = 1000  # normalized pixels are near 1, and huge ones would overflow the tower
_UNHONOURED = ("mrope_positions", "mrope_position_delta", "mrope_position_delta_scalar")
_UNHONOURED_IN_ITEMS = (
    *("feature_shm", "model_specific_data"),
    *("encoded", "encoded_deepstack", "encode_handshake"),
)


def normalize_images(
    request: TokenizedGenerateReqInput, config: VisionConfig, vocab_size: int
) -> None:
    """Takes the pad values out of `input_ids`, and adds each tile's hash to `input_digests`."""
    inputs, ids = request.multimodal_inputs, list(request.input_ids or ())
    assert inputs is not None
    _refuse_set(inputs, _UNHONOURED)
    if inputs.im_token_id not in (None, config.image_token_id):
        raise _bad(f"has an im_token_id that is not this model's, {config.image_token_id}")
    check_size(FIELD, len(inputs.mm_items), limits.MAX_TILES, "items")

    tiles: list[ImageTile] = []
    for item in inputs.mm_items:
        for tile in _split(item, config, len(ids)):
            tiles.append(tile)
            for token in ids[tile.start : tile.end]:
                if 0 <= token < vocab_size and token not in (config.image_token_id, item.pad_value):
                    raise _bad("has offsets that cover text, not placeholders")
        check_size(FIELD, len(tiles), limits.MAX_TILES, "tiles")
    tiles.sort(key=lambda tile: tile.start)
    if any(earlier.end > later.start for earlier, later in pairwise(tiles)):
        raise _bad("has offsets that overlap")

    unpadded = request.input_ids_unpadded or [config.image_token_id] * len(ids)
    if len(unpadded) != len(ids):
        raise invalid("input_ids_unpadded", "must be as long as input_ids")
    for start, end, pixels in tiles:
        ids[start:end] = unpadded[start:end]
        digest = hashlib.blake2b(pixels.data.data, digest_size=32, person=pixels.dtype.encode())
        request.input_digests.append((start, digest.digest()))
    items = [MultimodalItem(offsets=[(t.start, t.end - 1)], feature=t.pixels) for t in tiles]
    request.input_ids, request.multimodal_inputs = ids, MultimodalInputs(mm_items=items)


def _split(item: MultimodalItem, config: VisionConfig, prompt_length: int) -> list[ImageTile]:
    _refuse_set(item, _UNHONOURED_IN_ITEMS)
    if item.modality != _IMAGE_MODALITY:
        raise _bad(f"has a modality other than {_IMAGE_MODALITY}, and this model takes images")
    if item.feature is None or not item.offsets:
        raise _bad("needs a feature and offsets in each item")
    shape, dtype = item.feature.shape, item.feature.dtype
    tile_shape = [CHANNELS, config.tile_edge, config.tile_edge]
    if shape[-3:] != tile_shape or len(shape) > 5 or min(shape) < 1:
        raise _bad(f"needs a feature whose shape is {tile_shape}, after any count of tiles")
    count, size = math.prod(shape[:-3]), config.tile_tokens
    check_size(FIELD, max(count, len(item.offsets)), limits.MAX_TILES, "tiles")

    for first, last in item.offsets:
        if not 0 <= first <= last < prompt_length:
            raise _bad(f"has offsets outside the prompt's {prompt_length} tokens")
    lengths = [last + 1 - first for first, last in item.offsets]
    if sum(lengths) != count * size or any(length % size for length in lengths):
        raise _bad(f"needs offsets that give each tile {size} positions in a row, ends included")
    starts = [start for first, last in item.offsets for start in range(first, last + 1, size)]

    values = _read_values(item.feature).reshape(count, -1)
    return [
        ImageTile(start, start + size, WireTensor(dtype, tile_shape, Ext(RAW_BYTES, row.tobytes())))
        for start, row in zip(starts, values, strict=True)
    ]


def _read_values(tensor: WireTensor) -> np.ndarray:
    if tensor.dtype not in _ITEM_BYTES:
        raise _bad(f"needs a feature whose dtype is one of {', '.join(_ITEM_BYTES)}")
    content, expected = (
        _read_bytes(tensor.data),
        math.prod(tensor.shape) * _ITEM_BYTES[tensor.dtype],
    )
    if len(content) != expected:
        raise _bad(f"has a feature of {len(content)} bytes, whose shape and dtype need {expected}")
    if tensor.dtype == "bfloat16":  # the upper half of a float32, which numpy lacks
        values = np.frombuffer(content, np.uint16)
        numbers = (values.astype(np.uint32) << 16).view(np.float32)
    else:
        values = numbers = np.frombuffer(content, tensor.dtype)
    if not -_LARGEST_VALUE <= float(numbers.min()) <= float(numbers.max()) <= _LARGEST_VALUE:
        raise _bad(f"has a feature with a value outside -{_LARGEST_VALUE} to {_LARGEST_VALUE}")
    return values


def _read_bytes(data: Any) -> bytes | bytearray | memoryview:
    if isinstance(data, Ext) and data.code == RAW_BYTES:
        return memoryview(data.data)
    if isinstance(data, bytes | bytearray | memoryview):
        return data
    try:
        return base64.b64decode(data, validate=True)
    except (TypeError, ValueError):
        raise _bad("needs a feature whose data is raw bytes, or base64 in JSON") from None


def _refuse_set(struct: object, names: tuple[str, ...]) -> None:
    for name in names:
        if getattr(struct, name) not in (None, {}):
            raise _bad(f"sets {name}, which this server does not support")


def _bad(problem: str) -> RequestError:
    return invalid(FIELD, problem)
