"""What transformers computes for the same tokens: in fp32, and with the rounding of a format."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, DynamicCache, PreTrainedModel

CHUNK_TOKENS = 4096  # A pass has at most this many.
HEAD_ROWS = 512
BLOCK_SCORES = 1 << 26
FP8 = torch.float8_e4m3fn
ROUTERS = ".gate.weight", ".router.proj.weight"


@torch.no_grad()
def logprobs(
    model: PreTrainedModel,
    precision: str,
    texts: list[list[int]],
    places: list[tuple[int, int]],
    probes: list[int],
) -> Tensor:
    """[places, probes]: the logprobs of what follows each (text, position)."""
    if precision == "fp32":
        model.float()
    model.config._attn_implementation = _attend_in_blocks.__name__
    wanted = defaultdict(list)
    for row, (text, position) in enumerate(places):
        wanted[text].append((row, position))
    table = torch.full((len(places), len(probes)), torch.nan)
    rounding = _Fp8Products(model) if precision == "fp8" else nullcontext()
    for batch in _batches(texts):
        with rounding:
            hidden = _final_states(model, [texts[text] for text in batch])
        picks = [(row, i, at) for i, text in enumerate(batch) for row, at in wanted[text]]
        for first in range(0, len(picks), HEAD_ROWS):
            rows, members, positions = map(
                list, zip(*picks[first : first + HEAD_ROWS], strict=True)
            )
            logits = model.lm_head(hidden[members, positions]).float()
            table[rows] = logits.log_softmax(1)[:, probes].cpu()
    return table


def _batches(texts: list[list[int]]) -> Iterator[list[int]]:
    """Texts of like lengths go together, since the shorter ones are padded."""
    waiting = sorted(range(len(texts)), key=lambda text: -len(texts[text]))
    while waiting:
        count = max(1, CHUNK_TOKENS // len(texts[waiting[0]]))
        yield waiting[:count]
        del waiting[:count]


def _final_states(model: PreTrainedModel, texts: list[list[int]]) -> Tensor:
    padded = [text + [0] * (len(texts[0]) - len(text)) for text in texts]
    cache, states = DynamicCache(), []
    for ids in torch.tensor(padded, device=model.device).split(CHUNK_TOKENS, 1):
        torch.cuda.empty_cache()  # this chunk's tensors are too large for the last one's blocks
        states.append(model.model(ids, past_key_values=cache, use_cache=True).last_hidden_state)
    return torch.cat(states, 1)


def _attend_in_blocks(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: None, **options: Any
) -> tuple[Tensor, None]:
    """The family's own eager attention, a few queries at a time, since all would not fit."""
    attend = sys.modules[type(module).__module__].eager_attention_forward
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    window, cached = options.get("sliding_window") or keys, keys - queries
    size = max(1, BLOCK_SCORES // (batch * heads * min(keys, window + queries)))
    positions, blocks = torch.arange(keys, device=key.device), []
    for end in range(keys, cached, -size):  # the largest first, so the rest reuse its memory
        start = max(end - size, cached)
        seen = slice(max(0, start - window + 1), end)
        behind = positions[start:end, None] - positions[seen]
        mask = query.new_zeros(behind.shape)
        mask.masked_fill_((behind < 0) | (behind >= window), -torch.inf)
        block = query[:, :, start - cached : end - cached], key[:, :, seen], value[:, :, seen]
        blocks.append(attend(module, *block, mask[None, None], **options)[0])
    return torch.cat(blocks[::-1], 1), None


AttentionInterface.register(_attend_in_blocks.__name__, _attend_in_blocks)


class _Fp8Products(TorchFunctionMode):
    """Rounds both sides of every linear layer but the routers, with a scale for each row."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        named = model.named_parameters()
        self._routers = {id(weight) for name, weight in named if name.endswith(ROUTERS)}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is nn.functional.linear and id(args[1]) not in self._routers:
            args = (*map(_through_fp8, args[:2]), *args[2:])
        return function(*args, **kwargs or {})


def _through_fp8(values: Tensor) -> Tensor:
    scales = values.abs().amax(-1, keepdim=True).float().clamp(min=1e-30) / torch.finfo(FP8).max
    return ((values / scales).to(FP8).float() * scales).to(values.dtype)
