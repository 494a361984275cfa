"""SGLang's command line, for a worker in its prefill or decode mode."""

import json

from orchestrator.launch.engines.contract import (
    Command,
    EngineLauncher,
    EngineStart,
    Flags,
    Node,
    flag_words,
)
from wire_protocol.config.settings import ServeSettings
from wire_protocol.errors import StartupError
from wire_protocol.loopback import is_loopback
from wire_protocol.ranks import Role
from wire_protocol.request import Address

# These are places in a node's ports. SGLang takes up to 13 more after the one for its process
# groups, and each DP rank adds its number to the one for KV events.
HTTP_PORT, BOOTSTRAP_PORT, NCCL_PORT, DIST_INIT_PORT = range(4)
KV_EVENTS_PORT = DIST_INIT_PORT + 14
TRANSFER_BACKENDS = {"auto": "nixl", "nixl": "nixl", "tcp": "mooncake_tcp"}
# On CPUs, each SGLang worker would by default take most of the host's free memory.
CPU_POOL_TOKENS = 32_768


class SglangLauncher(EngineLauncher):
    name, module = "SGLang", "sglang"
    reserved = {
        "--model --model-path": "Give the model as MODEL",
        "--revision": "Use Twinpool's own --revision",
        "--json-model-override-args": "Use --hf-overrides",
        "--chat-template": "Use Twinpool's own --chat-template",
        "--served-model-name": "Use Twinpool's own --served-model-name",
        "--tokenizer-path --skip-tokenizer-init": (
            "The router and the engine must both use the model's own tokenizer"
        ),
        "--api-key --admin-api-key": "Twinpool makes the engine's key",
        "--config": "Twinpool passes the engine's key in that file. Give the flags themselves",
        "--host --port --grpc-mode --grpc-port --ssl-certfile --ssl-keyfile --nccl-port "
        "--disaggregation-bootstrap-port --kv-events-config": (
            "Twinpool chooses where and how the engine listens"
        ),
        "--disaggregation-mode": "A group's pool decides that",
        "--tp --tp-size --tensor-parallel-size": "Use Twinpool's own --tp-size",
        "--dp --dp-size --data-parallel-size --attn-dp-size --attention-data-parallel-size "
        "--enable-dp-attention": "Use Twinpool's own --dp-size, which is attention DP",
        "--pp --pp-size --pipeline-parallel-size": (
            "A group has --dp-size times --tp-size GPUs, and may span hosts"
        ),
        "--nnodes --node-rank --dist-init-addr --nccl-init-addr --base-gpu-id --gpu-id-step "
        "--use-ray": "Twinpool places the engine's processes",
        "--device": "Use Twinpool's own --device",
    }

    def check(self, settings: ServeSettings) -> None:
        super().check(settings)
        if settings.transport not in TRANSFER_BACKENDS:
            raise StartupError(
                f"--transport {settings.transport} does not apply to SGLang. Use nixl or tcp, or "
                "put --disaggregation-transfer-backend in --engine-args."
            )
        if settings.prefill == 0 and settings.max_prefill:
            raise StartupError(
                "--max-prefill needs --prefill above 0 with SGLang, whose workers either always "
                "hand off or never do."
            )

    def port_count(self, start: EngineStart) -> int:
        return KV_EVENTS_PORT + start.dp_size

    def command(self, start: EngineStart, node: Node, leader: Node) -> Command:
        # SGLang reads its key from no variable, and other users can read a command line.
        key_file = node.folder / "key.yaml"
        key_file.write_text(json.dumps({"api-key": start.key}))
        ours = _model_flags(start) | _router_flags(start)
        placement = _placement_flags(start, node, leader) | {"--config": key_file}
        # A later flag wins.
        arguments = [*flag_words(ours), *start.arguments, *flag_words(placement)]
        # Without its address, SGLang would look for a route to a public DNS server.
        environment = {"SGLANG_HOST_IP": node.host}
        # Each health check would take a second. SGLang's own watchdog ends a step that hangs.
        variables = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"}
        if start.device == "cpu":
            environment["SGLANG_USE_CPU_ENGINE"] = "1"
            if all(shard.cores for shard in start.shards):
                variables["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(
                    ",".join(map(str, shard.cores)) for shard in start.shards
                )
        return Command(["-m", "sglang.launch_server", *arguments], environment, variables)


def _model_flags(start: EngineStart) -> Flags:
    options, pool_tokens = start.options, start.options.kv_cache_tokens
    if start.device == "cpu":
        pool_tokens = pool_tokens or max(CPU_POOL_TOKENS, 2 * (options.max_model_len or 0))
    chunk_tokens = options.max_num_batched_tokens
    flags: Flags = {
        "--model-path": options.model,
        "--revision": options.revision,
        "--json-model-override-args": options.hf_overrides and json.dumps(options.hf_overrides),
        "--device": start.device,
        "--context-length": options.max_model_len,
        "--max-total-tokens": pool_tokens,
        # SGLang divides these two among its DP ranks.
        "--max-running-requests": options.max_num_seqs * start.dp_size,
        "--chunked-prefill-size": chunk_tokens and chunk_tokens * start.dp_size,
        "--mem-fraction-static": start.memory_share,
        "--quantization": options.quantization,
        "--load-format": "dummy" if options.load_format == "dummy" else None,
    }
    if options.draft_model:
        flags |= {
            "--speculative-algorithm": "STANDALONE",
            "--speculative-draft-model-path": options.draft_model,
            "--speculative-draft-model-revision": options.draft_revision,
            "--speculative-num-steps": options.draft_tokens,
            "--speculative-eagle-topk": 1,
            "--speculative-num-draft-tokens": options.draft_tokens + 1,
        }
    return flags


def _router_flags(start: EngineStart) -> Flags:
    flags: Flags = {
        # Otherwise each event of a stream repeats all of the earlier ones.
        "--incremental-streaming-output": True,
        "--enable-cache-report": True,
        "--grammar-backend": "llguidance",  # Our tool grammars are in its Lark.
        # These serve the chats that pass through.
        "--tool-call-parser": "auto",
        "--reasoning-parser": "auto",
        "--log-level-http": "warning",  # Health checks would fill the log.
        # An idle worker would spin on a core that its neighbours need.
        "--sleep-on-idle": start.device == "cpu" or None,
    }
    if start.hands_off:
        flags["--disaggregation-transfer-backend"] = TRANSFER_BACKENDS[start.options.transport]
        # By default, the first token would wait for the second.
        flags["--disaggregation-decode-first-token-stream"] = "admission"
    return flags


def _placement_flags(start: EngineStart, node: Node, leader: Node) -> Flags:
    # Anyone who can reach SGLang's inner sockets can run code, so on one host they stay on it.
    meeting_host = leader.host if start.node_count > 1 else "127.0.0.1"
    endpoint = f"tcp://{Address(node.host, node.ports[KV_EVENTS_PORT])}"
    if is_loopback(node.host):  # The events hold prompts, which other users are not to read.
        endpoint = f"ipc://{node.folder / 'kv-events'}"
    events = {"publisher": "zmq", "endpoint": endpoint, "bind": True}
    flags: Flags = {
        "--served-model-name": start.served_names[0],
        "--chat-template": node.template_file,
        "--host": node.host,
        "--port": node.ports[HTTP_PORT],
        "--nccl-port": node.ports[NCCL_PORT],
        "--kv-events-config": json.dumps(events),
        # SGLang's TP size counts every shard, and attention DP divides them into ranks.
        "--tp-size": start.dp_size * start.tp_size,
        "--attn-dp-size": start.dp_size,
        "--nnodes": start.node_count,
        "--node-rank": start.node_rank,
        "--dist-init-addr": Address(meeting_host, leader.ports[DIST_INIT_PORT]),
    }
    if start.hands_off:
        flags["--disaggregation-mode"] = start.role
    if start.hands_off and start.role is Role.PREFILL:
        flags["--disaggregation-bootstrap-port"] = leader.ports[BOOTSTRAP_PORT]
    return flags
