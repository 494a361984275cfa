"""The model registry, which lists every supported family by its `model_type`."""

from typing import Any

from engine_core.config.decoder import Family
from engine_core.config.families.gemma import GEMMA3, GEMMA4, GEMMA4_UNIFIED
from engine_core.config.families.glm import GLM4_MOE
from engine_core.config.families.gpt_oss import GPT_OSS
from engine_core.config.families.granite import GRANITES
from engine_core.config.families.llama import LLAMA, MINISTRAL3, MISTRAL, MIXTRAL, SMOLLM3
from engine_core.config.families.minimax import MINIMAX_M2
from engine_core.config.families.phi import PHI3
from engine_core.config.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from engine_core.config.inputs import TEXT_ONLY_ARCHITECTURES, VISION_ARCHITECTURE, architecture_of
from wire_protocol.errors import StartupError

FAMILIES = {
    family.model_type: family
    for family in (
        *(GEMMA3, GEMMA4, GEMMA4_UNIFIED, GLM4_MOE, GPT_OSS, *GRANITES, LLAMA, MINIMAX_M2),
        *(MINISTRAL3, MISTRAL, MIXTRAL, PHI3, QWEN2, QWEN3, QWEN3_MOE, SMOLLM3),
    )
}


def find_family(content: dict[str, Any]) -> Family:
    """Returns the family that the content of a config.json names."""
    name = architecture_of(content)
    for family in FAMILIES.values():
        if name in (family.architecture, family.model_type):
            return family
    names = [each.architecture for each in FAMILIES.values()]
    supported = ", ".join(sorted([*names, *TEXT_ONLY_ARCHITECTURES, VISION_ARCHITECTURE]))
    raise StartupError(f"The architecture {name} is not supported. Twinpool runs {supported}.")
