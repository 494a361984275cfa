"""What the decoder asks of a backend. Activations are contiguous tensors of [rows, columns]."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from engine_core.kv_cache.page_tables import TableWrite

Matrix = Any  # a linear layer, in the backend's own format
Experts = Any  # a shard's experts of one layer, in the backend's own format
Plan = Any  # where a step's rows are in the KV pool, in the backend's own format

MXFP4_BLOCK = 32  # inputs that share a scale


# (page table, start, end): consecutive rows of a step, at those positions of one sequence.
Segment = tuple[int, int, int]


class Projection(NamedTuple):
    weight: Tensor  # [outputs, inputs], as in the checkpoint
    bias: Tensor | None = None
    whole: Tensor | None = None  # the weight with every input, if this has only a shard's
    # With these exponents, `weight` is MXFP4: two e2m1 values in each byte, the low one first.
    scales: Tensor | None = None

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
    step_tokens: int  # the most prompt tokens in a step, by default

    def matrix(self, *parts: Projection, exact: bool = False) -> Matrix:
        """A layer with the outputs of `parts` side by side. An `exact` one stays in floats."""

    def gated_matrix(self, gate: Projection, up: Projection, exact: bool = False) -> Matrix:
        """A layer whose output is `silu(gate(x)) * up(x)`."""

    def vocabulary(self, weight: Tensor) -> Matrix:
        """The head, or a table for `embed`."""

    def experts(self, experts: list[Expert], own: range) -> Experts:
        """`own` is their place among all the layer's experts."""

    def activations(self, values: Tensor) -> Tensor:
        """A copy of `values` on the device, in the type of activations."""

    def empty(self, *shape: int) -> Tensor: ...

    def mark(self) -> Callable[[], None]:
        """Returns what waits until the device has ended every operation so far, and no later."""

    def step(self, threads: int) -> AbstractContextManager[None]:
        """Surrounds the operations of one step."""

    def write_tables(self, writes: list[TableWrite]) -> None: ...

    def plan(self, segments: list[Segment], rewinds: Tensor | None = None) -> Plan:
        """`rewinds` has, for each row, how far it lies before the position in its segment."""

    def repeat(self, work: Callable[[Plan, Buffers], None], plan: Plan, buffers: Buffers) -> None:
        """Has the effect of `work(plan, buffers)`, but may replay an earlier call's operations.

        So `work` must always do the same, and with `rms_norm`, `linear`, `rotate_and_store` and
        `attend` alone, on those whole buffers.
        """

    def embed(self, table: Matrix, token_ids: Tensor) -> Tensor: ...

    def rms_norm(self, x: Tensor, weight: Tensor, out: Tensor) -> None: ...

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, add: bool = False) -> None:
        """Writes the layer's output to `out`, or adds it."""

    def mix(self, x: Tensor, scores: Tensor, experts: Experts, out: Tensor, add: bool) -> None:
        """Routes each row by its `scores`, and writes or adds the weighted sum of its experts.

        Those on other shards add nothing.
        """

    def rotate_and_store(
        self, qkv: Tensor, plan: Plan, layer: int, head_norms: Tensor | None
    ) -> None:
        """Applies RoPE to Q in place and to K, and writes K and V to the pool.

        `head_norms` is [2, head_dim]: the weights of an RMS norm of each head of Q and of K.
        """

    def attend(
        self, qkv: Tensor, plan: Plan, layer: int, out: Tensor, sinks: Tensor | None = None
    ) -> None:
        """Causal attention of the rotated Q over the pool, within the layer's window.

        `sinks` has a logit for each head, which joins its softmax but has no value.
        """

    def overflowed(self, plan: Plan) -> set[int]:
        """The segments that stored a key or value which the pool's type cannot hold."""
