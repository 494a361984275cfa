"""The model registry, which lists every supported family by its `model_type`."""

from typing import Any

from engine_core.config.decoder import Family
from engine_core.config.families.gpt_oss import GPT_OSS
from engine_core.config.families.llama import LLAMA, MISTRAL, MIXTRAL
from engine_core.config.families.qwen import QWEN2, QWEN3, QWEN3_MOE
from engine_core.config.inputs import VISION_ARCHITECTURE
from wire_protocol.errors import StartupError

FAMILIES = {
    family.model_type: family
    for family in (GPT_OSS, LLAMA, MISTRAL, MIXTRAL, QWEN2, QWEN3, QWEN3_MOE)
}


def find_family(content: dict[str, Any]) -> Family:
    """Returns the family that the content of a config.json names."""
    names = content.get("architectures") or content.get("model_type")
    name = str(names[0] if isinstance(names, list) else names)
    for family in FAMILIES.values():
        if name in (family.architecture, family.model_type):
            return family
    supported = ", ".join([*(each.architecture for each in FAMILIES.values()), VISION_ARCHITECTURE])
    raise StartupError(f"The architecture {name} is not supported. Twinpool runs {supported}.")
