"""Decides which nodes of a shared cluster each pool may use. It does no I/O."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.launch.layout import RayNode
from wire_protocol.ranks import Role

DEFAULT_LABEL = "pool"

Selector = dict[str, str]  # This is Ray's syntax, where "!x" is anything but x.


def select_nodes(
    label: str | None, nodes: Sequence[RayNode]
) -> tuple[dict[Role, Selector], list[RayNode]]:
    """Returns each pool's selector, and the nodes, marked with the pools that may use them.

    A `label` that was named is required, since an autoscaler may have yet to add its nodes.
    """
    key = label or DEFAULT_LABEL
    values = {node.labels.get(key) for node in nodes if node.cpus}
    wanted = {}
    for role, other in zip(Role, reversed(Role), strict=True):
        if label or role in values:
            wanted[role] = role.value
        elif other in values and len(values) > 1:
            wanted[role] = f"!{other}"

    def roles(node: RayNode) -> tuple[Role, ...]:
        return tuple(role for role in Role if _matches(wanted.get(role), node.labels.get(key)))

    selectors = {role: {key: value} for role, value in wanted.items()}
    return selectors, [replace(node, roles=roles(node)) for node in nodes]


def describe(selector: Selector) -> str:
    return "".join(
        f" on a node {'without' if value[0] == '!' else 'with'} the label {key}={value.lstrip('!')}"
        for key, value in selector.items()
    )


def _matches(wanted: str | None, value: str | None) -> bool:
    return wanted is None or (value != wanted[1:] if wanted[0] == "!" else value == wanted)
