"""What a request asks to be told about the model's own distribution."""

import math

from torch import Tensor

from engine_core.sampling.kernels import largest
from wire_protocol.outputs import Token
from wire_protocol.request import TokenizedGenerateReqInput


def wants_logprobs(request: TokenizedGenerateReqInput) -> bool:
    return bool(request.return_logprob or request.top_logprobs_num or request.token_ids_logprob)


def describe(
    logprobs: Tensor, requests: list[TokenizedGenerateReqInput], tokens: list[list[Token]]
) -> None:
    """Fill in `tokens[i]` from row i of `logprobs`, as `requests[i]` asks."""
    rows: list[int] = []
    ids: list[int] = []
    for row, (request, row_tokens) in enumerate(zip(requests, tokens, strict=True)):
        wanted = [*(request.token_ids_logprob or ()), *(token.id for token in row_tokens)]
        rows += [row] * len(wanted)
        ids += wanted
    picked = iter(logprobs[rows, ids].tolist())
    tops = _top(logprobs, max(request.top_logprobs_num for request in requests))

    for request, row_tokens, top in zip(requests, tokens, tops, strict=True):
        probed = [next(picked) for _ in request.token_ids_logprob or ()]
        for token in row_tokens:
            logprob = next(picked)
            token.logprob = logprob if request.return_logprob else None
            token.top = top[: request.top_logprobs_num] or None
            token.probed = probed or None


def _top(logprobs: Tensor, count: int) -> list[list[tuple[int, float]]]:
    if count <= 0:
        return [[]] * len(logprobs)
    values, ids = largest(logprobs, min(count, logprobs.shape[1]))
    return [
        [(token, value) for token, value in zip(*row, strict=True) if value > -math.inf]
        for row in zip(ids.tolist(), values.tolist(), strict=True)
    ]
