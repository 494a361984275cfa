"""Reads what a frontend sends."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from orchestrator.api.errors import invalid
from orchestrator.api.multimodal.payload import RAW_BYTES
from wire_protocol.request import (
    LogprobStage,
    MultimodalInputs,
    SamplingParams,
    TokenizedGenerateReqInput,
    WireRequest,
    WireSamplingParams,
    WireTensor,
)

ADD, ABORT, CONTROL = b"\x00", b"\x01", b"\x02"
UNSTREAMED_INTERVAL = 50

_DECODE_ERRORS = (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError)


class Unreadable(Exception):
    """A message that cannot even be answered."""


def decode(payload: bytes, kind: Any) -> Any:
    try:
        # Skipping over it first refuses a claimed length before anything is allocated for it.
        return msgspec.msgpack.decode(msgspec.msgpack.decode(payload, type=Raw), type=kind)
    except _DECODE_ERRORS as error:
        raise Unreadable(str(error)[:200]) from None


class _WireFields:
    """Decodes each field of one of the wire's structs on its own, so that an error can name it."""

    def __init__(self, struct: type[msgspec.Struct]) -> None:
        fields, tag = msgspec.structs.fields(struct), struct.__struct_config__.tag
        self._decoders = {
            field.name: msgspec.msgpack.Decoder(field.type).decode for field in fields
        }
        slots = [(name, Raw, Raw()) for name in self._decoders]
        self.undecoded = msgspec.defstruct("Undecoded", slots, array_like=True, tag=tag)

    def read(self, undecoded: Any) -> dict[str, Any]:
        values = {}
        for name, decode_field in self._decoders.items():
            if raw := getattr(undecoded, name):
                try:
                    values[name] = decode_field(raw)
                except _DECODE_ERRORS as error:
                    raise invalid(name, f"is not valid: {str(error)[:200]}") from None
        return values


_REQUEST = _WireFields(WireRequest)
_SAMPLING = _WireFields(WireSamplingParams)


class Add:
    """An ADD whose id is known, so that whatever else is wrong with it can be answered."""

    def __init__(self, frames: Sequence[bytes]) -> None:
        """`frames` are the payload and then the aux frames."""
        self._frames = frames
        self._undecoded = decode(frames[0], _REQUEST.undecoded)
        self.rid: str = decode(self._undecoded.rid, str)

    def request(self) -> TokenizedGenerateReqInput:
        """Returns the request for `Service.prepare`, or raises `RequestError`."""
        try:
            sampling = decode(self._undecoded.sampling_params, _SAMPLING.undecoded)
        except Unreadable:
            raise invalid("sampling_params", "must be an array") from None
        params = SamplingParams(**_SAMPLING.read(sampling))
        others = _REQUEST.read(msgspec.structs.replace(self._undecoded, sampling_params=Raw()))
        request = TokenizedGenerateReqInput(
            sampling_params=params, logprob_stage=LogprobStage.MASKED, **others
        )
        if request.validation_error:
            return request

        if params.n != 1:
            raise invalid("n", "must be 1 on the engine wire. Send an ADD for each choice")
        if params.seed is None:
            params.seed = zlib.crc32(self.rid.encode())
        if not request.stream:
            params.stream_interval = UNSTREAMED_INTERVAL
        if request.multimodal_inputs:
            for tensor in _tensors(request.multimodal_inputs):
                self._inline(tensor)
        return request

    def _inline(self, tensor: WireTensor) -> None:
        if isinstance(tensor.data, int):
            if not 0 < tensor.data < len(self._frames):
                raise invalid("multimodal_inputs", f"names frame {tensor.data}, which was not sent")
            tensor.data = msgspec.msgpack.Ext(RAW_BYTES, self._frames[tensor.data])


def _tensors(inputs: MultimodalInputs) -> Iterator[WireTensor]:
    tensors = [inputs.mrope_positions, inputs.mrope_position_delta]
    for item in inputs.mm_items:
        tensors += [item.feature, *(item.model_specific_data or {}).values()]
    return filter(None, tensors)
