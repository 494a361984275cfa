"""Loads this process's part of the model, and the draft model, as a rank's settings say."""

from engine_core.batch import PAGE_TOKENS
from engine_core.config.model import ModelConfig
from engine_core.distributed.sharding import Shard
from engine_core.loading.model_files import fetch_model
from engine_core.runner.engine import Engine
from wire_protocol.cache_groups import CacheGroups
from wire_protocol.errors import StartupError
from wire_protocol.ranks import RankSettings


def load_engine(settings: RankSettings) -> Engine:
    folder = fetch_model(settings.model, not settings.dummy_weights, settings.revision)
    dp_rank = settings.dp_rank if settings.dp_size > 1 else 0
    tokens = settings.kv_cache_tokens
    draft = settings.draft_model and fetch_model(
        settings.draft_model, weights=False, revision=settings.draft_revision
    )
    engine = Engine(
        folder,
        ModelConfig.load(
            folder, settings.quantization, settings.hf_overrides, settings.least_context
        ),
        tokens and tokens // PAGE_TOKENS,
        settings.device,
        shard=Shard(settings.tp_sockets.tp_rank, settings.tp_size, dp_rank, settings.dp_size),
        rendezvous=settings.tp_sockets.rendezvous,
        dummy=settings.dummy_weights,
        gpu_share=settings.gpu_share,
        draft=ModelConfig.load(draft) if draft else None,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens,
    )
    longest = cache_groups(engine, bool(draft)).longest(engine.pool.pages)
    if (tokens := longest * PAGE_TOKENS) < settings.least_context:
        raise StartupError(
            f"--max-model-len {settings.least_context} does not fit in the {tokens} tokens of KV "
            "that its pool has room for. Lower it, or raise --kv-cache-tokens or --tp-size."
        )
    return engine


def cache_groups(engine: Engine, has_draft_model: bool) -> CacheGroups:
    """A draft model numbers its pages after the first group's, so that one must keep them all."""
    groups = engine.pool.groups
    windows = engine.config.sliding_windows
    if has_draft_model:
        windows[0] = None
    token_bytes = [group.bytes_per_token for group in groups]
    return CacheGroups.of(windows, PAGE_TOKENS, engine.step_tokens, token_bytes)


def load_draft_engine(settings: RankSettings, target: Engine) -> Engine | None:
    """Loads the draft model, unsharded, on the device of the rank's leader."""
    if not settings.draft_model:
        return None
    dummy = settings.dummy_weights
    folder = fetch_model(settings.draft_model, not dummy, settings.draft_revision)
    config, pages = ModelConfig.load(folder), target.pool.pages
    gpu = target.process_groups.shard.index
    return Engine(folder, config, pages, settings.device, dummy=dummy, gpu_share=None, gpu=gpu)
