"""vLLM's command line, for a worker that moves KV with its NIXL connector."""

import json
from pathlib import Path

from orchestrator.launch.engines.contract import (
    Command,
    EngineLauncher,
    EngineStart,
    Flags,
    Node,
    flag_words,
)
from wire_protocol.config.limits import MAX_TOP_LOGPROBS
from wire_protocol.config.settings import ServeSettings
from wire_protocol.errors import StartupError
from wire_protocol.loopback import is_loopback
from wire_protocol.ranks import Role

ENTRY_SCRIPT = Path(__file__).with_name("scripts") / "serve_vllm.py"
# These are places in a node's ports. Each DP rank adds its number to the side channel's.
HTTP_PORT, MASTER_PORT, DP_RPC_PORT, SIDE_CHANNEL_PORT = range(4)
KV_ROLES = {Role.PREFILL: "kv_producer", Role.DECODE: "kv_consumer"}
# vLLM binds this to a free port at VLLM_HOST_IP, which the router reads from /kv_event_sources.
ANY_PORT = "tcp://*:0"


class VllmLauncher(EngineLauncher):
    name, module = "vLLM", "vllm"
    health_path = "/health?engine_core"
    unsupported = {
        "kv_cache_tokens": "Use --gpu-memory-utilization, or --kv-cache-memory-bytes in "
        "--engine-args",
    }
    reserved = {
        "--model": "Give the model as MODEL",
        "--revision": "Use Twinpool's own --revision",
        "--hf-overrides": "Use Twinpool's own --hf-overrides",
        "--chat-template": "Use Twinpool's own --chat-template",
        "--served-model-name": "Use Twinpool's own --served-model-name",
        "--tokenizer --tokenizer-revision --skip-tokenizer-init": (
            "The router and the engine must both use the model's own tokenizer"
        ),
        "--api-key": "Twinpool makes the engine's key. Its own --api-key is for clients",
        "--hf-token": "Set HF_TOKEN, since other users can read a command line",
        "--host --port --uds --grpc --root-path --ssl-certfile --ssl-keyfile": (
            "Twinpool chooses where and how the engine listens"
        ),
        "-tp --tensor-parallel-size": "Use --tp-size, so that Ray reserves the GPUs",
        "-dp --data-parallel-size": "Use --dp-size, so that Ray reserves the GPUs",
        "-pp --pipeline-parallel-size -pcp --prefill-context-parallel-size": (
            "A group has --dp-size times --tp-size GPUs, and may span hosts"
        ),
        "-n --nnodes -r --node-rank --master-addr --master-port --headless "
        "--distributed-executor-backend --data-parallel-backend --data-parallel-rank "
        "--data-parallel-address --data-parallel-rpc-port --data-parallel-size-local "
        "--data-parallel-start-rank --data-parallel-external-lb --data-parallel-hybrid-lb": (
            "Twinpool places the engine's processes"
        ),
        "--disable-log-stats": "The router reads the engine's metrics",
    }

    def check(self, settings: ServeSettings) -> None:
        super().check(settings)
        if settings.transport not in ("auto", "nixl"):
            raise StartupError(
                f"--transport {settings.transport} does not apply to vLLM, which moves KV with "
                "NIXL. Set UCX_TLS to choose how NIXL does."
            )

    def port_count(self, start: EngineStart) -> int:
        return SIDE_CHANNEL_PORT + start.dp_size

    def command(self, start: EngineStart, node: Node, leader: Node) -> Command:
        # A later flag wins. vLLM merges the dotted keys of a JSON flag, but would let them
        # replace a whole object of the user's.
        defaults = {
            name: value
            for name, value in (_model_flags(start) | _router_flags(start, node)).items()
            if not start.gives(name) and not start.gives(name.partition(".")[0])
        }
        arguments = [str(ENTRY_SCRIPT), "serve", start.options.model, *flag_words(defaults)]
        arguments += [*start.arguments, *flag_words(_placement_flags(start, node, leader))]
        environment = {
            "VLLM_API_KEY": start.key,
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": node.host,
            "VLLM_NIXL_SIDE_CHANNEL_HOST": node.host,
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(node.ports[SIDE_CHANNEL_PORT]),
        }
        # NIXL can move the state of a recurrent layer only in this layout.
        variables = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"} if start.hands_off else {}
        if start.device == "cpu":
            environment["VLLM_CPU_OMP_THREADS_BIND"] = _thread_binding(start)
            if start.gives("--enforce-eager"):  # The first request would still compile a sampler.
                variables["TORCH_COMPILE_DISABLE"] = "1"
        return Command(arguments, environment, variables)


def _model_flags(start: EngineStart) -> Flags:
    options = start.options
    # With -1, vLLM takes the longest sequence that its KV pool holds.
    fitted = -1 if start.kv_cache_bytes else None
    flags: Flags = {
        "--revision": options.revision,
        "--hf-overrides": options.hf_overrides and json.dumps(options.hf_overrides),
        "--max-model-len": options.max_model_len or fitted,
        "--max-num-seqs": options.max_num_seqs,
        "--max-num-batched-tokens": options.max_num_batched_tokens,
        "--gpu-memory-utilization": start.memory_share,
        "--quantization": options.quantization,
        "--load-format": "dummy" if options.load_format == "dummy" else None,
    }
    if not start.gives("--gpu-memory-utilization"):  # On CPUs, that is a share of all memory.
        flags["--kv-cache-memory-bytes"] = start.kv_cache_bytes
    # vLLM's CPU runner dies on a seeded request whose prompt is split over steps.
    if start.device == "cpu" and not start.gives("--enable-chunked-prefill"):
        flags["--no-enable-chunked-prefill"] = True
    if options.draft_model:
        draft = {"method": "draft_model", "model": options.draft_model}
        more = {"revision": options.draft_revision, "num_speculative_tokens": options.draft_tokens}
        flags["--speculative-config"] = json.dumps(draft | more)
    return flags


def _router_flags(start: EngineStart, node: Node) -> Flags:
    # KV events hold prompts, so they avoid TCP where they can. DP ranks cannot number a path.
    is_local = is_loopback(node.host) and start.dp_size == 1
    flags: Flags = {
        "--enable-prompt-tokens-details": True,
        "--disable-uvicorn-access-log": True,  # Health checks would fill the log.
        "--max-logprobs": MAX_TOP_LOGPROBS,
        "--structured-outputs-config.backend": "guidance",  # Our tool grammars are in its Lark.
        "--kv-events-config.enable_kv_cache_events": "true",
        "--kv-events-config.endpoint": f"ipc://{node.folder}/kv-events" if is_local else ANY_PORT,
    }
    if start.hands_off:
        flags["--kv-transfer-config.kv_connector"] = "NixlConnector"
        flags["--kv-transfer-config.kv_role"] = KV_ROLES[start.role]
        flags["--kv-transfer-config.kv_load_failure_policy"] = "fail"  # The router tries again.
    return flags


def _placement_flags(start: EngineStart, node: Node, leader: Node) -> Flags:
    flags: Flags = {
        "--served-model-name": start.served_names,
        "--chat-template": node.template_file,
        "--host": node.host,
        "--port": node.ports[HTTP_PORT],
        "--tensor-parallel-size": start.tp_size,
        "--data-parallel-size": start.dp_size,
    }
    if start.node_count > 1:
        flags |= {
            "--nnodes": start.node_count,
            "--node-rank": start.node_rank,
            "--master-addr": leader.host,
            "--master-port": leader.ports[MASTER_PORT],
            "--data-parallel-rpc-port": leader.ports[DP_RPC_PORT],
            "--headless": start.node_rank > 0 or None,
        }
    return flags


def _thread_binding(start: EngineStart) -> str:
    """Lists each shard's cores. NIXL polls without pause, so it is left one where there are two."""
    if not all(shard.cores for shard in start.shards):
        return "nobind"
    cores = [(start.hands_off and shard.cores[:-1]) or shard.cores for shard in start.shards]
    return "|".join(",".join(map(str, each)) for each in cores)
