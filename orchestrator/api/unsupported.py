"""Inputs that the dialects parse but this server does not serve."""

from collections.abc import Sequence

from wire_protocol.errors import RequestError
from wire_protocol.request import TokenizedGenerateReqInput


def refuse_unsupported(request: TokenizedGenerateReqInput) -> None:
    inputs = {
        "multimodal_inputs": request.multimodal_inputs,
        "input_ids_unpadded": request.input_ids_unpadded,
        "input_multi_ids": request.input_multi_ids,
        "input_extra_infos": request.input_extra_infos,
    }
    for field, value in inputs.items():
        if value is not None:
            raise RequestError(f"{field} is not supported by this server.", field)


def refuse_pictures(urls: Sequence[str], field: str) -> None:
    if urls:
        raise RequestError(f"{field} has a picture, but this model takes only text.", field)
