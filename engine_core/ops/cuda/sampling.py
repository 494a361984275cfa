"""The passes of `sampling.kernels` on the GPU, with the same noise for each (key, token)."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_core.ops.transfers import upload, upload_indices

BLOCK = 2048


def apply_bitmasks(logits: Tensor, masks: dict[int, bytes]) -> None:
    vocab_size, device = logits.shape[1], logits.device
    size = triton.cdiv(vocab_size, 8)
    packed = np.frombuffer(bytearray().join(mask[:size] for mask in masks.values()), np.uint8)
    _keep_allowed[(len(masks), triton.cdiv(vocab_size, BLOCK))](
        logits, upload_indices([*masks], device), upload(packed, device), vocab_size, BLOCK
    )


def best_tokens(
    logits: Tensor,
    bounds: Tensor,
    rows: np.ndarray,
    temperatures: np.ndarray,
    keys: np.ndarray,
    no_token: int,
) -> Tensor:
    vocab_size = logits.shape[1]
    blocks = triton.cdiv(vocab_size, BLOCK)
    draws = np.empty((len(rows), 4), np.uint32)
    draws[:, 0], draws[:, 1] = rows, temperatures.astype(np.float32).view(np.uint32)
    draws[:, 2], draws[:, 3] = np.divmod(keys, np.uint64(2**32))
    on_device = upload(draws.view(np.int32), logits.device)
    scores = logits.new_empty(len(rows), blocks)
    tokens = torch.empty_like(scores, dtype=torch.int32)
    winners = tokens.new_empty(len(rows), dtype=torch.int64)
    _best_of_block[(len(rows), blocks)](
        logits, bounds.contiguous(), on_device, scores, tokens, vocab_size, BLOCK
    )
    _best_of_row[(len(rows),)](
        scores,
        tokens,
        winners,
        vocab_size,
        no_token,
        blocks,
        triton.next_power_of_2(blocks),
        num_warps=1,
    )
    return winners


@triton.jit
def _keep_allowed(logits, rows, masks, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    index, token = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    byte = tl.load(masks + index * ((VOCAB + 7) // 8) + token // 8, token < VOCAB, 0)
    banned = ((byte.to(tl.int32) >> (token % 8)) & 1) == 0
    tl.store(
        logits + tl.load(rows + index) * VOCAB + token, -float("inf"), banned & (token < VOCAB)
    )


@triton.jit
def _best_of_block(logits, bounds, draws, scores, tokens, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    draw = draws + 4 * tl.program_id(0)
    row = tl.load(draw).to(tl.int64)
    temperature = tl.load(draw + 1).to(tl.float32, bitcast=True)
    key_high = tl.load(draw + 2).to(tl.uint32, bitcast=True)
    key_low = tl.load(draw + 3).to(tl.uint32, bitcast=True)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logit = tl.load(logits + row * VOCAB + token, token < VOCAB, -float("inf"))

    bits = (_mix32(_mix32(token.to(tl.uint32) ^ key_low) + key_high) >> 1).to(tl.int32)
    uniform = (bits.to(tl.float32) + 0.5) / 2147483648.0
    rest = ((2147483647 - bits).to(tl.float32) + 0.5) / 2147483648.0
    # This is -log(1 - uniform), by its series where fp32 would lose the difference.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    exponential = tl.where(uniform < 0.03, series, -tl.log(rest))

    competes = (logit >= tl.load(bounds + 2 * row)) & (logit <= tl.load(bounds + 2 * row + 1))
    score = tl.where(competes, logit - temperature * tl.log(exponential), -float("inf"))
    best = tl.max(score, 0)
    place = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + place, best)
    tl.store(tokens + place, tl.min(tl.where(score == best, token, VOCAB), 0))


@triton.jit
def _best_of_row(
    scores,
    tokens,
    winners,
    VOCAB: tl.constexpr,
    NO_TOKEN: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Picks a row's best token. The first of equals wins, as on the CPU."""
    block = tl.arange(0, BLOCK)
    places = tl.program_id(0) * BLOCKS + block
    score = tl.load(scores + places, block < BLOCKS, -float("inf"))
    wins = (score == tl.max(score, 0)) & (score > -float("inf"))
    token = tl.min(tl.load(tokens + places, wins, VOCAB), 0)
    tl.store(winners + tl.program_id(0), tl.where(token < VOCAB, token, NO_TOKEN))


@triton.jit
def _mix32(value):
    value = (value ^ (value >> 16)) * 0x85EBCA6B
    value = (value ^ (value >> 13)) * 0xC2B2AE35
    return value ^ (value >> 16)
