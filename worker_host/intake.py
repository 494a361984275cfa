"""A rank's last check of an ADD. Routers validate requests, so this only keeps a rank alive."""

from wire_protocol.config import limits
from wire_protocol.dispatch import Dispatch


def flaw(dispatch: Dispatch, pool_tokens: int) -> str | None:
    """Why the schedulers could never finish this request, if there is a reason."""
    request, leg = dispatch.request, dispatch.leg
    params, prompt = request.sampling_params, request.input_ids or []
    tokens = prompt + request.output_ids
    distinct = set(tokens)
    if not prompt or min(distinct) < 0 or max(distinct) >= 2**63:
        return "its prompt is empty or has a bad token id"
    if params.max_new_tokens is None or not 1 <= params.n <= limits.MAX_BATCH_CHOICES:
        return "its sampling parameters are not normalized"
    if max(len(tokens), len(prompt) + params.max_new_tokens - 1) > pool_tokens:
        return f"it does not fit in a KV pool of {pool_tokens} tokens"
    if request.logprob_start_len >= len(prompt):
        return "logprob_start_len is past its prompt"
    if leg and not (leg.bootstrap.host and leg.bootstrap.port):
        return "it is one leg of a handoff, but names no bootstrap service"
    return None
