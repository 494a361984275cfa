"""Which `--quantization` runs where. Free of torch."""

from engine_core.model_config import ModelConfig
from wire_protocol.errors import StartupError


def check_quantization(quantization: str | None, config: ModelConfig, on_gpu: bool) -> None:
    device, offered = ("a GPU", "fp8") if on_gpu else ("a CPU", "int8")
    if quantization not in (None, offered):
        raise StartupError(
            f"--quantization {quantization} does not run on {device}. "
            f"Use --quantization {offered}, or another --device."
        )
    if quantization == "fp8" and config.experts:
        raise StartupError("--quantization fp8 does not support models with experts. Leave it out.")
