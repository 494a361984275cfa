"""What a request asks to be told about the model's own distribution."""

import math

import torch
from torch import Tensor

from wire_protocol.outputs import Token
from wire_protocol.request import TokenizedGenerateReqInput

_MAX_GROUP = 64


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
    """Like `topk`, but faster: the best tokens lie in the groups that have the best maxima."""
    rows, vocab_size = logprobs.shape
    if count <= 0:
        return [[]] * rows
    group_size = math.gcd(vocab_size, _MAX_GROUP)
    groups = vocab_size // group_size
    maxima = logprobs.view(rows, groups, group_size).amax(2)
    best_groups = maxima.topk(min(count, groups)).indices
    members = torch.arange(group_size, device=logprobs.device)
    candidates = (best_groups[:, :, None] * group_size + members).flatten(1)
    values, places = logprobs.gather(1, candidates).topk(min(count, vocab_size))
    return [
        list(zip(row_ids, row_values, strict=True))
        for row_ids, row_values in zip(
            candidates.gather(1, places).tolist(), values.tolist(), strict=True
        )
    ]
