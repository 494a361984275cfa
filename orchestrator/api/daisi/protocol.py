"""Daisi's messages, and the two revisions of its enums."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator.api.errors import invalid
from orchestrator.api.grpc.schema import ProtoSchema

SCHEMA = ProtoSchema(Path(__file__).with_name("daisi.proto"))
TOOL_GROUPS = SCHEMA.enum_names("InferenceToolGroups")
OUTPUT_FORMATS = SCHEMA.enum_names("InferenceOutputFormats")

THINKING, TOOLING = 1, 2


@dataclass(frozen=True)
class Revision:
    text_type: int
    think_levels: tuple[str, ...]


REVISIONS = {
    "original": Revision(3, ("Basic", "ChainOfThought", "TreeOfThought")),
    "current": Revision(4, ("Basic", "BasicWithTools", "Skilled")),
}


def name_of(field: str, value: int, names: Sequence[str]) -> str:
    if not 0 <= value < len(names):
        raise invalid(field, f"must be from 0 to {len(names) - 1}")
    return names[value]
