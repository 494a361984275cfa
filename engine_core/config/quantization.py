"""How large each weight format is, and where it runs. `engine_core.quantization` has the rest."""

from engine_core.config.decoder import DecoderConfig
from wire_protocol.errors import StartupError

UNQUANTIZED = "16-bit"
# MXFP4 has 4 bits for each weight, and a byte of scale for each 32 weights.
BYTES_PER_WEIGHT = {UNQUANTIZED: 2, "int8": 1, "fp8": 1, "mxfp4": 17 / 32}


def check_quantization(quantization: str | None, config: DecoderConfig, on_gpu: bool) -> None:
    device, offered = ("a GPU", "fp8") if on_gpu else ("a CPU", "int8")
    if quantization not in (None, offered):
        raise StartupError(
            f"--quantization {quantization} does not run on {device}. "
            f"Use --quantization {offered}, or another --device."
        )
    if config.experts and config.experts.weight_format == "mxfp4" and not on_gpu:
        raise StartupError(
            "This checkpoint's experts are in MXFP4, which runs only on a GPU. "
            "On a CPU, use a bf16 checkpoint of the model."
        )
