"""The activations of a gated MLP, in one form that every backend computes."""

import math
from typing import NamedTuple


class Activation(NamedTuple):
    """Computes `gate * sigmoid(slope * gate + cubic * gate ** 3) * up`.

    With a limit, as in gpt-oss, `gate` is first capped at it, and `up` is clamped and raised by 1.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = 0.0


SILU = Activation()
GELU_TANH = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
