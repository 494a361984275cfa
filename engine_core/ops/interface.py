"""What the decoder asks of a backend. Activations are contiguous tensors of [rows, columns]."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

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


class Expert(NamedTuple):
    gate: Projection
    up: Projection
    down: Projection


class Ops(Protocol):
    chunk_tokens: int  # the smallest prefill chunk that runs at nearly full speed

    def matrix(self, *parts: Projection) -> Matrix:
        """One layer whose outputs are those of `parts`, side by side."""

    def gated_matrix(self, gate: Projection, up: Projection) -> Matrix:
        """A layer whose output is `silu(gate(x)) * up(x)`."""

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
