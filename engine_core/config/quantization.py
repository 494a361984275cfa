"""Which `--quantization` runs where. Free of torch."""

from engine_core.config.model import ModelConfig
from wire_protocol.errors import StartupError


def check_quantization(quantization: str | None, config: ModelConfig, on_gpu: bool) -> None:
    device, offered = ("a GPU", "fp8") if on_gpu else ("a CPU", "int8")
    if quantization not in (None, offered):
        raise StartupError(
            f"--quantization {quantization} does not run on {device}. "
            f"Use --quantization {offered}, or another --device."
        )
    if config.experts and config.experts.mxfp4 and not on_gpu:
        raise StartupError(
            "This checkpoint's experts are in MXFP4, which runs only on a GPU. "
            "On a CPU, use a bf16 checkpoint of the model."
        )
