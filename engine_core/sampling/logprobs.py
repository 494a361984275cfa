"""What a request asks to be told about the distribution of each token."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from engine_core.ops.transfers import download, upload, upload_indices
from engine_core.sampling.kernels import apply_bitmasks, largest
from wire_protocol.outputs import IMPOSSIBLE, Token
from wire_protocol.request import TokenizedGenerateReqInput


def wants_logprobs(request: TokenizedGenerateReqInput) -> bool:
    return bool(request.return_logprob or request.top_logprobs_num or request.token_ids_logprob)


def apply_temperatures(
    logprobs: Tensor, logits: Tensor, rows: list[tuple[int, int, float]]
) -> None:
    """Applies temperatures. Each of `rows` is (row of `logprobs`, row of `logits`, temperature)."""
    targets, sources, temperatures = zip(*rows, strict=True)
    index = upload(np.array([targets, sources], np.int64), logits.device)
    scaled = logits.index_select(0, index[1])
    scaled -= scaled.amax(1, keepdim=True)  # A tiny temperature could otherwise overflow.
    scaled /= upload(np.array(temperatures, np.float32), logits.device)[:, None]
    logprobs.index_copy_(0, index[0], scaled.log_softmax(1))


def apply_masks(logprobs: Tensor, masks: dict[int, bytes]) -> None:
    """Renormalizes each row that has a mask over the tokens that it allows."""
    apply_bitmasks(logprobs, masks)
    rows = upload_indices([*masks], logprobs.device)
    logprobs.index_copy_(0, rows, logprobs.index_select(0, rows).log_softmax(1))


def look_up_logprobs(
    logprobs: Tensor, requests: list[TokenizedGenerateReqInput], ids: Tensor, drawn: list[range]
) -> Callable[[list[list[Token]]], None]:
    """Launches what `requests[i]` asks of row i, whose tokens are those of `ids` at `drawn[i]`.

    Returns what fills in each row's tokens, once the device has done that.
    """
    probes: list[int] = []
    rows: list[int] = []
    places: list[int] = []  # These index `ids`, followed by `probes`.
    for row, (request, own) in enumerate(zip(requests, drawn, strict=True)):
        first = len(ids) + len(probes)
        probes += request.token_ids_logprob or ()
        places += [*range(first, len(ids) + len(probes)), *own]
        rows += [row] * (len(places) - len(rows))
    if probes:
        ids = torch.cat([ids, upload_indices(probes, ids.device)])
    index = upload(np.array([rows, places], np.int64), ids.device)
    values = download(logprobs[index[0], ids[index[1]]])
    count = min(max(request.top_logprobs_num for request in requests), logprobs.shape[1])
    best = [*map(download, largest(logprobs, count))] if count > 0 else []

    def describe(tokens: list[list[Token]]) -> None:
        picked, tops = iter(values.tolist()), _pairs(*best) if best else [[]] * len(tokens)
        for request, row_tokens, top in zip(requests, tokens, tops, strict=True):
            probed = [max(next(picked), IMPOSSIBLE) for _ in request.token_ids_logprob or ()]
            for token in row_tokens:
                logprob = next(picked)
                token.logprob = logprob if request.return_logprob else None
                token.top = top[: request.top_logprobs_num] or None
                token.probed = probed or None

    return describe


def _pairs(values: Tensor, ids: Tensor) -> list[list[tuple[int, float]]]:
    """Where a mask leaves too few tokens, impossible ones fill the list to its length."""
    tops, count = [], values.shape[1]
    for row in zip(ids.tolist(), values.tolist(), strict=True):
        top = [(token, value) for token, value in zip(*row, strict=True) if value > -math.inf]
        if missing := count - len(top):
            unlisted = sorted(set(range(count)) - {token for token, _ in top})
            top += [(token, IMPOSSIBLE) for token in unlisted[:missing]]
        tops.append(top)
    return tops
