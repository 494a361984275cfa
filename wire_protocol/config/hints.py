"""Hints for a user who gives an option that a command does not have."""

from collections.abc import Callable, Collection

from wire_protocol.config.settings import ALIASES, COMMANDS, options_of

# Flags of vLLM and SGLang. docs/configuration.md has the same rows, and a test compares them.
FOREIGN_FLAGS = {
    "--model": "Give the model as `MODEL`, or with `--model-path`",
    "-tp --tp": "Use `--tp-size`",
    "-dp --dp": "Use `--dp-size`, or `--prefill` and `--decode` for independent groups",
    "--enable-dp-attention --enable-expert-parallel --ep-size --ep": (
        "Not needed, because the ranks of `--dp-size` use attention DP and share out the experts"
    ),
    "-pp --pipeline-parallel-size --pp-size": "Not supported. `--tp-size` splits a model",
    "--nnodes --node-rank --dist-init-addr --distributed-executor-backend --headless": (
        "Not supported. For several hosts, submit `serve` as a Ray job, or use `worker` and `route`"
    ),
    "--disaggregation-mode --kv-transfer-config": (
        "Not needed, because `serve` starts both pools. `worker` runs one group, with `--role`"
    ),
    "--disaggregation-transfer-backend": "Use `--transport`",
    "--disaggregation-bootstrap-port": "Use `--bootstrap-port` of `worker`",
    "--mem-fraction-static": (
        "Use `--gpu-memory-utilization`, which covers activations as well as weights and KV"
    ),
    "--max-total-tokens --kv-cache-memory-bytes --num-gpu-blocks-override": (
        "Use `--kv-cache-tokens`, which counts tokens"
    ),
    "--max-running-requests": "Use `--max-num-seqs`",
    "--chunked-prefill-size --max-prefill-tokens": "Use `--max-num-batched-tokens`",
    "--enable-chunked-prefill": "Not needed, because long prompts are always read in chunks",
    "--enable-prefix-caching": "Not needed, because the prefix cache is always on",
    "--no-enable-prefix-caching --disable-radix-cache": (
        "Not supported. A request with a `cache_salt` of its own shares no pages"
    ),
    "--block-size --page-size": "Not supported. A page holds 16 tokens",
    "--swap-space --cpu-offload-gb --enable-hierarchical-cache": (
        "Not supported. Weights and KV stay on the device"
    ),
    "--scheduling-policy --schedule-policy --enable-priority-scheduling": (
        "Not supported. Prompts run in order of `priority`, lowest first, and then deadline"
    ),
    "--dtype --kv-cache-dtype": "Not supported. The device decides the precision",
    "-q": "Use `--quantization`",
    "--enforce-eager --disable-cuda-graph --cuda-graph-max-bs --compilation-config": (
        "Not supported. Twinpool chooses which steps run as CUDA graphs"
    ),
    "--attention-backend --sampling-backend": "Not supported. The device decides the kernels",
    "--speculative-config --speculative-algorithm": (
        "Use `--draft-model` and `--draft-tokens`. Prompt lookup is on by default, "
        "and EAGLE and MTP are not supported"
    ),
    "--speculative-draft-model-path": "Use `--draft-model`, which takes a whole small model",
    "--speculative-num-draft-tokens": "Use `--draft-tokens`",
    "--trust-remote-code": "Not needed, because no code from a model's repository is run",
    "--json-model-override-args --rope-scaling --rope-theta": "Use `--hf-overrides`",
    "--tokenizer --tokenizer-path --tokenizer-mode --tokenizer-revision --skip-tokenizer-init": (
        "Not supported. The tokenizer is the model's own `tokenizer.json`"
    ),
    "--download-dir": "Set `HF_HUB_CACHE`",
    "--hf-token": "Set `HF_TOKEN`",
    "--enable-lora --lora-modules --lora-paths": (
        "Not supported. Merge the adapter into the weights"
    ),
    "--task --runner --is-embedding": "Not supported. Only models that generate text are served",
    "--enable-auto-tool-choice --tool-call-parser": (
        "Not needed, because the format of tool calls is read from the chat template"
    ),
    "--reasoning-parser": "Not needed, because reasoning is separated by default",
    "--chat-template-content-format": "Not needed, because it is learned from the chat template",
    "--default-chat-template-kwargs": "Not supported. A request can give `chat_template_kwargs`",
    "--generation-config --override-generation-config --sampling-defaults": (
        "Not supported. Give sampling parameters in each request"
    ),
    "--seed --random-seed": "Not supported. Give a seed in each request",
    "--structured-outputs-config --guided-decoding-backend --grammar-backend": (
        "Not needed, because structured output is always on, and has one backend"
    ),
    "--allowed-media-domains": "Use `--image-hosts`",
    "--root-path --fastapi-root-path": "Not supported. Have the proxy strip its prefix",
    "--uds": "Not supported. Use `--host` and `--port`",
    "--ssl-certfile": "Use `--tls-cert`",
    "--ssl-keyfile": "Use `--tls-key`",
    "--ssl-ca-certs --ssl-cert-reqs": "Not supported. Have a proxy check client certificates",
    "--admin-api-key": "Use `--admin-key`",
    "--allowed-methods --allowed-headers --allow-credentials": (
        "Not supported. `--allowed-origins` is the only CORS option"
    ),
    "--api-server-count --tokenizer-worker-num": "Use `--routers`",
    "--shutdown-timeout": "Use `--drain-timeout`",
    "--enable-log-requests": "Use `--log-requests`",
    "--disable-log-requests --no-enable-log-requests --disable-uvicorn-access-log": (
        "Not needed, because requests are not logged by default"
    ),
    "--log-level --uvicorn-log-level": "Not supported. `--log-requests` adds a line a request",
    "--enable-metrics": "Not needed, because `/metrics` is always on",
    "--enable-prompt-tokens-details --enable-cache-report": (
        "Not needed, because usage always has `cached_tokens`"
    ),
    "--otlp-traces-endpoint --enable-trace": "Set `OTEL_EXPORTER_OTLP_ENDPOINT`",
}

# This option removes a guard, so it is never suggested for a typo.
_NEVER_SUGGESTED = ("no_auth",)
# With fewer letters, a typo usually spells another word, as `cors` does for `cores`.
_LEAST_LETTERS = 5


def as_option(name: str) -> str:
    return name.lstrip("-").replace("-", "_").lower()


_HINTS = {as_option(name): hint for names, hint in FOREIGN_FLAGS.items() for name in names.split()}


def hint_for(name: str, options: Collection[str], spell: Callable[[str], str]) -> str:
    """Returns advice on `name`. `spell` writes one of the command's `options` as a user would."""
    given = as_option(name).partition(".")[0]  # vLLM takes the keys of a JSON flag after a dot
    spellings = [*options, *(alias for alias, option in ALIASES.items() if option in options)]
    for option in spellings:
        if _letters(given) == _letters(option):
            return f"Did you mean {spell(option)}?"
    if given in _HINTS:
        return _HINTS[given].replace("`", "") + "."
    meant = ALIASES.get(given, given)
    if commands := [command for command, kind in COMMANDS.items() if meant in options_of(kind)]:
        return f"It is an option of twinpool {' and '.join(commands)}."
    for option in spellings:
        if option not in _NEVER_SUGGESTED and _is_typo(given, option):
            return f"Did you mean {spell(option)}?"
    return "See --help."


def _letters(option: str) -> str:
    return option.replace("_", "")


def _is_typo(given: str, option: str) -> bool:
    """Whether one letter is wrong, missing or extra, or two have changed places."""
    # One letter is all that tells `tp` from `dp`, or either from another kind of parallelism.
    if any(len(word) <= 2 and word not in given.split("_") for word in option.split("_")):
        return False
    typed, meant = _letters(given), _letters(option)
    rest, due = typed, meant
    while rest and rest[:1] == due[:1]:
        rest, due = rest[1:], due[1:]
    if rest == due[:2][::-1] + due[2:]:
        return True
    is_one_off = rest[1:] in (due, due[1:]) or rest == due[1:]
    return is_one_off and len(typed) >= _LEAST_LETTERS
