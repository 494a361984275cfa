"""Fetches models in the command's own process, where its operator sees the progress."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from engine_core.model_files import fetch_model
from wire_protocol.settings import EngineOptions


async def fetch(model: str, weights: bool) -> Path:
    """Not on the loop's own threads, which it waits for: Ctrl-C abandons a download."""
    thread = ThreadPoolExecutor(1, "download")
    fetched = thread.submit(fetch_model, model, weights)
    thread.shutdown(wait=False)
    return await asyncio.wrap_future(fetched)


async def with_local_models(options: EngineOptions) -> EngineOptions:
    """Fetches all that this host's ranks will load. The result names each model by its folder."""
    weights = options.load_format != "dummy"
    model = await fetch(options.model, weights)
    draft = options.draft_model and str(await fetch(options.draft_model, weights))
    return replace(options, model=str(model), draft_model=draft)
