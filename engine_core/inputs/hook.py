"""The model input hook: a plug-in that turns a model's own inputs into embeddings."""

from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

import torch
from torch import Tensor

from engine_core.batch import Span
from engine_core.config.inputs import HookConfig
from engine_core.loading.weights import Checkpoint
from wire_protocol.errors import RequestError, StartupError

ENTRY_POINT_GROUP = "twinpool.input_hooks"
WEIGHTS_PREFIX = "input_hook."


@dataclass(frozen=True, slots=True)
class HookInput:
    """What a hook is told about the rows that it is given. It must change none of this."""

    start: int  # This is the position of the first row.
    token_ids: list[int]  # There is one for each row.
    multi_ids: list[list[int]]  # This is the request's whole `input_multi_ids`.
    extra_infos: list[dict[Any, Any]]  # This is the request's whole `input_extra_infos`.


class InputHook:
    def __init__(
        self, config: HookConfig, hidden_size: int, checkpoint: Checkpoint, like: Tensor
    ) -> None:
        self._config = config
        installed = entry_points(group=ENTRY_POINT_GROUP)
        if config.name not in installed.names:
            raise StartupError(
                f"The model needs the input hook {config.name!r}: "
                f"install the package that adds it to {ENTRY_POINT_GROUP}."
            )
        try:
            module: torch.nn.Module = installed[config.name].load()(hidden_size, **config.options)
        except Exception as error:
            raise StartupError(f"Cannot load the input hook {config.name!r}: {error}") from error
        module.load_state_dict(checkpoint.state_of(module, WEIGHTS_PREFIX))
        self._module = module.to(like).eval()

    def apply(self, rows: Tensor, span: Span) -> Tensor:
        request = span.sequence.request
        given = HookInput(
            span.start,
            span.sequence.tokens[span.start : span.end],
            request.input_multi_ids or [],
            request.input_extra_infos or [],
        )
        try:
            embeddings: Tensor = self._module(rows, given)
        except ValueError as error:
            field = next((name for name in self._config.takes if name in str(error)), None)
            raise RequestError(f"The model refused its input: {error}", field) from error
        return embeddings.view_as(rows)
