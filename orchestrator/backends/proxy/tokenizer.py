"""Finds the tokenizer of another engine's workers, and checks that it is really theirs."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from orchestrator.api.core.other_model import OtherEngineModel
from orchestrator.backends.base import ASK_SECONDS, ListedWorker
from orchestrator.backends.proxy.upstream import Json, Upstream
from orchestrator.backends.proxy.worker import UNLIMITED, HttpWorker, HttpWorkerInfo
from orchestrator.launch.downloads import fetch
from orchestrator.text.chat import ChatFormat, Conversation
from orchestrator.text.tokenizer import Tokenizer
from wire_protocol.config.settings import RouteSettings
from wire_protocol.errors import RequestError, StartupError

_TEXT = "Is 12,345.6 the\n  naïve answer to 你好?"
_MESSAGES = [{"role": "user", "content": _TEXT}]


@dataclass(frozen=True)
class WorkersModel:
    folder: Path
    config: OtherEngineModel
    # If false, the workers have a chat template, or defaults for it, that the router lacks.
    renders_chats: bool


async def read_workers_model(
    listed: ListedWorker,
    info: HttpWorkerInfo,
    settings: RouteSettings,
    template: str | None,
    session: aiohttp.ClientSession,
) -> WorkersModel:
    """Raises a `StartupError` that says why the router cannot tokenize for these workers."""
    if settings.pass_through:
        raise StartupError("--pass-through is set.")
    if not (name := settings.model or info.model_path):
        raise StartupError("The workers do not say where their model is. Name it with --model.")
    if info.context_length == UNLIMITED:
        raise StartupError("The workers do not give their max_model_len.")
    try:
        folder = await fetch(name, weights=False, revision=settings.revision)
    except StartupError as error:
        raise StartupError(f"{error} Name this host's copy of it with --model.") from error
    config, tokenizer = OtherEngineModel.load(folder, settings.hf_overrides), Tokenizer(folder)

    async def differs(ours: list[int], body: Json) -> bool:
        """A worker that cannot tokenize this has no other way of doing it."""
        upstream, worker = Upstream(session, "/tokenize", {}), HttpWorker(listed, lambda: None)
        try:
            async with asyncio.timeout(ASK_SECONDS):
                answer = await upstream.fetch(worker, {"model": info.models[0].get("id")} | body)
        except (RequestError, TimeoutError):
            return False
        return isinstance(answer, dict) and answer.get("tokens", ours) != ours

    if await differs(await tokenizer.encode(_TEXT), {"prompt": _TEXT}):
        raise StartupError(f"The workers do not tokenize as {name} does. Name theirs with --model.")
    chat = ChatFormat(folder, False, tokenizer, template)
    try:
        prompt = chat.render(Conversation(_MESSAGES))
    except (RequestError, StartupError):
        return WorkersModel(folder, config, renders_chats=False)
    ours = await tokenizer.encode(prompt, add_special_tokens=False)
    is_ours = bool(template) or not await differs(ours, {"messages": _MESSAGES})
    return WorkersModel(folder, config, is_ours)
