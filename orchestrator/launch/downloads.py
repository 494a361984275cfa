"""Fetches models in the command's own process, where its operator sees the progress."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from engine_core.loading.model_files import commit_of, fetch_model
from wire_protocol.config.settings import EngineOptions

Settings = TypeVar("Settings", bound=EngineOptions)


async def fetch(model: str, weights: bool, revision: str | None) -> Path:
    """Downloads on a thread that the event loop will not wait for, so that Ctrl-C abandons it."""
    thread = ThreadPoolExecutor(1, "download")
    fetched = thread.submit(fetch_model, model, weights, revision)
    thread.shutdown(wait=False)
    return await asyncio.wrap_future(fetched)


async def with_commits(options: Settings) -> Settings:
    """Resolves each revision now, so that a rank loads the same files wherever and whenever."""

    async def resolve(model: str, revision: str | None) -> str | None:
        return commit_of(model, await fetch(model, False, revision))

    commit = await resolve(options.model, options.revision)
    draft = options.draft_model and await resolve(options.draft_model, options.draft_revision)
    return replace(options, revision=commit, draft_revision=draft)


async def with_local_models(options: EngineOptions) -> EngineOptions:
    """Fetches all that this host's ranks will load. The result names each model by its folder."""
    weights = options.load_format != "dummy"
    model = await fetch(options.model, weights, options.revision)
    draft = options.draft_model
    draft = draft and str(await fetch(draft, weights, options.draft_revision))
    return replace(options, model=str(model), revision=None, draft_model=draft, draft_revision=None)
