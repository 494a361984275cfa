"""gpt-oss has attention with sinks, and experts with biases that are stored stacked."""

from engine_core.config.quantization import STACKED_MXFP4
from engine_core.layers.block import Block
from engine_core.layers.experts import MixtureOfExperts
from engine_core.layers.linear import LINEAR_METHODS
from engine_core.layers.scope import Scope
from engine_core.models import llama
from engine_core.ops.interface import Expert
from engine_core.quantization.base import Projection
from engine_core.quantization.layouts import load_stacked_mxfp4


def decoder_layer(layer: Scope) -> list[Block]:
    return llama.decoder_layer(layer, mlp=_experts)


def _experts(layer: Scope) -> MixtureOfExperts:
    config, scope = layer.config, layer / "mlp.experts"
    assert config.experts
    hidden, inner, count = config.hidden_size, config.experts.inner_size, config.experts.count

    def load(name: str, outputs: int, inputs: int) -> list[Projection]:
        module = (scope / name).name
        if f"{module}_blocks" in scope.checkpoint or config.format_of(module) == STACKED_MXFP4:
            stacked = load_stacked_mxfp4(scope.checkpoint, module, count, outputs, inputs)
        else:
            weights = scope.take(name, count, inputs, outputs).mT
            stacked = Projection(weights, method=LINEAR_METHODS[config.linear_format])
        stacked = stacked._replace(bias=scope.take(f"{name}_bias", count, outputs))
        return [stacked.select(expert) for expert in range(count)]

    gate_ups, downs = load("gate_up_proj", 2 * inner, hidden), load("down_proj", hidden, inner)
    gate, up = slice(0, None, 2), slice(1, None, 2)  # Their outputs alternate.
    experts = [
        Expert(gate_up.select(gate), gate_up.select(up), down)
        for gate_up, down in zip(gate_ups, downs, strict=True)
    ]
    return MixtureOfExperts(layer / "mlp.router", experts, router_bias=True)
