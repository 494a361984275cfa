"""The kinds of rotary position embedding that a config may ask for."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, get_args

import msgspec

from engine_core.config.keys import ConfigKeys, Count, Positive

Fraction = Annotated[float, msgspec.Meta(gt=0, le=1)]

PARTIAL = "partial_rotary_factor"
# Families give these keys different meanings, or ignore them, so a family must ask for them.
_FAMILY_KEYS = {PARTIAL, "mscale", "mscale_all_dim", "llama_4_scaling_beta"}


class PlainRope(
    msgspec.Struct,
    frozen=True,
    kw_only=True,
    forbid_unknown_fields=True,
    tag_field="rope_type",
    tag="default",
):
    rope_theta: Positive
    partial_rotary_factor: Fraction = 1.0  # Only this leading part of a head turns.

    def width(self, head_dim: int) -> int:
        """Returns how many of a head's values are paired, each with the one half as many on."""
        return int(head_dim * self.partial_rotary_factor)


class LinearRope(PlainRope, frozen=True, kw_only=True, tag="linear"):
    factor: Positive


class Llama3Rope(PlainRope, frozen=True, kw_only=True, tag="llama3"):
    factor: Positive
    low_freq_factor: Positive
    high_freq_factor: Positive
    original_max_position_embeddings: Count


class YarnRope(PlainRope, frozen=True, kw_only=True, tag="yarn"):
    factor: Positive
    original_max_position_embeddings: Count
    attention_factor: Positive | None = None
    attn_factor: Positive = 1.0  # This multiplies the scale; `attention_factor` replaces it.
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    mscale: Positive | None = None
    mscale_all_dim: Positive | None = None
    llama_4_scaling_beta: float = 0.0  # Queries grow by this times the log of their position.


class LongRope(PlainRope, frozen=True, kw_only=True, tag="longrope"):
    """Has two sets of factors, and a server keeps to one, so that cached keys never go stale."""

    short_factor: tuple[Positive, ...]
    long_factor: tuple[Positive, ...]
    original_max_position_embeddings: Annotated[int, msgspec.Meta(gt=1)]
    factor: Positive
    attention_factor: Positive | None = None


class ProportionalRope(PlainRope, frozen=True, kw_only=True, tag="proportional"):
    """Pairs the whole head, and turns only the leading `partial_rotary_factor` of the pairs."""

    factor: Positive = 1.0

    def width(self, head_dim: int) -> int:
        return head_dim


Rope = PlainRope | LinearRope | Llama3Rope | YarnRope | LongRope | ProportionalRope


def read_rope(
    keys: ConfigKeys, max_positions: int, default: Mapping[str, Any], honoured: Collection[str]
) -> Rope:
    """Reads either spelling of RoPE's keys. `default` stands in if the config has neither."""
    scaling = keys.take("rope_scaling", dict | None)
    parameters = keys.take("rope_parameters", dict | None)
    if not (scaling or parameters):
        parameters = default
    theta = keys.take("rope_theta", Positive, 10000.0)
    outer = {"rope_theta": (parameters or {}).get("rope_theta") or theta}
    if PARTIAL in honoured:
        outer[PARTIAL] = keys.take(PARTIAL, Fraction | None) or 1.0
    given = outer | {k: v for k, v in (scaling or parameters or {}).items() if v is not None}
    key = "rope_scaling" if scaling else "rope_parameters"
    return parse_rope(keys, key, given, max_positions, honoured)


def parse_rope(
    keys: ConfigKeys,
    key: str,
    given: dict[str, Any],
    max_positions: int,
    honoured: Collection[str] = (),
) -> Rope:
    """Converts the parameters that were found under `key`, and changes them as it does."""
    name = given.setdefault("rope_type", given.pop("type", "default"))
    given.pop("max_position_embeddings", None)  # It only restates the config's.
    if name in ("llama3", "yarn", "longrope"):
        original = given.setdefault("original_max_position_embeddings", max_positions)
        if name == "longrope" and isinstance(original, int):
            given.setdefault("factor", max_positions / max(original, 1))
    if name == "proportional" or given.get(PARTIAL) == 1:
        honoured = {*honoured, PARTIAL}
    for kind in get_args(Rope):
        if kind.__struct_config__.tag == name:
            known = {"rope_type", *kind.__struct_fields__} - _FAMILY_KEYS.difference(honoured)
            for unknown in sorted(given.keys() - known):
                keys.refuse(f"{key}.{unknown}", f"Twinpool does not apply it to {name} RoPE")
                del given[unknown]
    rope: Rope = keys.convert(key, given, Rope, stand_in=PlainRope(rope_theta=1.0))
    return rope


def check_rope(keys: ConfigKeys, rope: Rope, head_dim: int) -> None:
    width, shape = rope.width(head_dim), ["head_dim", "hidden_size", "num_attention_heads"]
    if width % 2:
        keys.refuse(PARTIAL, f"it leaves an odd {width} of a head's values to turn", shape)
    elif isinstance(rope, LongRope):
        for name in ("short_factor", "long_factor"):
            if len(getattr(rope, name)) != width // 2:
                keys.refuse(name, f"it needs one entry for each of the {width // 2} pairs", shape)


def for_context(rope: Rope, max_positions: int, wanted: int | None) -> tuple[Rope, int]:
    """Returns the RoPE that serves sequences of `wanted` tokens, and the most that it can serve.

    LongRoPE keeps to its short factors and its original length, unless a longer one is wanted.
    """
    if not isinstance(rope, LongRope) or (wanted or 0) > rope.original_max_position_embeddings:
        return rope, max_positions
    short = msgspec.structs.replace(rope, long_factor=rope.short_factor)
    return short, min(max_positions, rope.original_max_position_embeddings)
