"""What the decoder asks of a backend. Activations are contiguous tensors of [rows, columns]."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from engine_core.batch import PAGE_TOKENS

Matrix = Any  # a linear layer, in the backend's own format
Experts = Any  # a shard's experts of one layer, in the backend's own format
Plan = Any  # where a step's rows are in the KV pool, in the backend's own format


class Segment(NamedTuple):
    """Consecutive rows of a step, which are positions `start:end` of one sequence."""

    pages: list[int]
    start: int
    end: int

    def slot(self, position: int) -> int:
        return self.pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS


class Projection(NamedTuple):
    weight: Tensor  # [outputs, inputs], as in the checkpoint
    bias: Tensor | None = None
    whole: Tensor | None = None  # the weight with every input, if this has only a shard's

    def scaled(
        self, largest: float, outputs: slice, device: torch.device | None = None
    ) -> tuple[Tensor, Tensor]:
        """Some outputs' weights in fp32, each divided so that they reach `largest`; the divisors.

        Those come from the whole matrix, so that every `--tp-size` rounds a weight the same way.
        """
        whole = self.weight if self.whole is None else self.whole
        scales = whole[outputs].to(device).abs().amax(1).float().clamp_(min=1e-30) / largest
        return self.weight[outputs].to(device) / scales[:, None], scales


class Expert(NamedTuple):
    gate: Projection
    up: Projection
    down: Projection


class Buffers(NamedTuple):
    """The activations of a forward pass."""

    x: Tensor
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    gated: Tensor


class Ops(Protocol):
    chunk_tokens: int  # the smallest prefill chunk that runs at nearly full speed

    def matrix(self, *parts: Projection, exact: bool = False) -> Matrix:
        """A layer with the outputs of `parts` side by side. An `exact` one stays in floats."""

    def gated_matrix(self, gate: Projection, up: Projection, exact: bool = False) -> Matrix:
        """A layer whose output is `silu(gate(x)) * up(x)`."""

    def vocabulary(self, weight: Tensor) -> Matrix:
        """The head, or a table for `embed`."""

    def experts(self, experts: list[Expert]) -> Experts: ...

    def activations(self, values: Tensor) -> Tensor:
        """A copy of `values` on the device, in the type of activations."""

    def empty(self, *shape: int) -> Tensor: ...

    def indices(self, values: list[int]) -> Tensor: ...

    def wait(self) -> None:
        """Until the device has ended every operation so far."""

    def step(self, threads: int) -> AbstractContextManager[None]:
        """Surrounds the operations of one step."""

    def plan(self, segments: list[Segment]) -> Plan: ...

    def repeat(self, work: Callable[[Plan, Buffers], None], plan: Plan, buffers: Buffers) -> None:
        """Has the effect of `work(plan, buffers)`, but may replay an earlier call's operations.

        So `work` must always do the same, and with `rms_norm`, `linear`, `rotate_and_store` and
        `attend` alone, on those whole buffers.
        """

    def embed(self, table: Matrix, token_ids: list[int]) -> Tensor: ...

    def rms_norm(self, x: Tensor, weight: Tensor, out: Tensor) -> None: ...

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool = False) -> None:
        """Writes the layer's output to `out`, or adds it."""

    def mix(self, x: Tensor, experts: Experts, chosen: Tensor, weights: Tensor) -> Tensor:
        """For each row, the weighted sum of its chosen experts. Those not here add nothing."""

    def rotate_and_store(
        self, qkv: Tensor, plan: Plan, layer: int, head_norms: Tensor | None
    ) -> None:
        """Applies RoPE to Q in place and to K, and writes K and V to the pool.

        `head_norms` is [2, head_dim]: the weights of an RMS norm of each head of Q and of K.
        """

    def attend(self, qkv: Tensor, plan: Plan, layer: int, out: Tensor) -> None:
        """Causal attention of the rotated Q over the pool, within the layer's window."""

    def overflowed(self, plan: Plan) -> set[int]:
        """The segments that stored a key or value which the pool's type cannot hold."""
