"""Phi-3, Phi-3.5 and Phi-4, which are all `Phi3ForCausalLM`."""

from typing import Any

from engine_core.config.decoder import DecoderConfig, Family
from engine_core.config.keys import ConfigKeys, Count
from engine_core.config.rope import PARTIAL

_ORIGINAL = "original_max_position_embeddings"


def _respell(content: dict[str, Any]) -> dict[str, Any]:
    """LongRoPE has had two other names here, and its original length is outside its parameters."""
    for key in ("rope_scaling", "rope_parameters"):
        rope = content.get(key)
        name = isinstance(rope, dict) and rope.get("rope_type", rope.get("type"))
        if name in ("longrope", "su", "yarn"):
            content[key] = content[key] | {"rope_type": "longrope", _ORIGINAL: content[_ORIGINAL]}
    return content


def _read(keys: ConfigKeys, config: DecoderConfig) -> DecoderConfig:
    window = keys.take("sliding_window", Count | None)
    # The long models name a window that no sequence can outgrow.
    return config.with_window(window if window and window < config.max_positions else None)


PHI3 = Family(
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    model="engine_core.models.phi3",
    read=_read,
    defaults={"max_position_embeddings": 4096, _ORIGINAL: 4096, "rms_norm_eps": 1e-5},
    rope_keys=(PARTIAL,),
    respell=_respell,
    harmless=(_ORIGINAL, "auto_map", "embd_pdrop", "resid_pdrop"),
    neutral={"full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False},
)
