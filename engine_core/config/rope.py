"""The kinds of rotary position embedding that a config may ask for."""

from collections.abc import Mapping
from typing import Any, get_args

import msgspec

from engine_core.config.keys import ConfigKeys, Count, Positive


class PlainRope(
    msgspec.Struct,
    frozen=True,
    kw_only=True,
    forbid_unknown_fields=True,
    tag_field="rope_type",
    tag="default",
):
    rope_theta: Positive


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


Rope = PlainRope | LinearRope | Llama3Rope | YarnRope


def read_rope(keys: ConfigKeys, max_positions: int, default: Mapping[str, Any]) -> Rope:
    """Reads either spelling of RoPE's keys. `default` stands in if the config has neither."""
    scaling = keys.take("rope_scaling", dict | None)
    parameters = keys.take("rope_parameters", dict | None)
    if not (scaling or parameters):
        parameters = default
    given = {k: v for k, v in (scaling or parameters or {}).items() if v is not None}
    theta = keys.take("rope_theta", Positive, 10000.0)
    given.setdefault("rope_theta", (parameters or {}).get("rope_theta") or theta)
    given.setdefault("rope_type", given.pop("type", "default"))
    if given["rope_type"] in ("llama3", "yarn"):
        given.setdefault("original_max_position_embeddings", max_positions)
    if given.get("partial_rotary_factor") == 1:
        del given["partial_rotary_factor"]
    key = "rope_scaling" if scaling else "rope_parameters"
    for kind in get_args(Rope):
        if kind.__struct_config__.tag == given["rope_type"]:
            for unknown in sorted(given.keys() - {"rope_type", *kind.__struct_fields__}):
                reason = f"Twinpool does not apply it to {given['rope_type']} RoPE"
                keys.refuse(f"{key}.{unknown}", reason)
                del given[unknown]
    rope: Rope = keys.convert(key, given, Rope, stand_in=PlainRope(rope_theta=theta))
    return rope
