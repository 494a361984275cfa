"""The engines that `--engine` can name, besides Twinpool's own."""

from orchestrator.launch.engines.contract import EngineLauncher
from orchestrator.launch.engines.sglang import SglangLauncher
from orchestrator.launch.engines.vllm import VllmLauncher

LAUNCHERS: dict[str, EngineLauncher] = {
    each.module: each for each in (VllmLauncher(), SglangLauncher())
}
