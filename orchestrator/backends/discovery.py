"""Asks a worker's HTTP side what it is."""

import enum
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from orchestrator.backends.twinpool.membership import WorkerInfo, WorkerState
from wire_protocol.config.settings import Count, Port, RouteSettings
from wire_protocol.errors import StartupError
from wire_protocol.ranks import PROTOCOL_VERSION, Role

ASK_SECONDS = 5.0
HEALTH_SECONDS = 25.0  # SGLang answers only once it has made a token, or 20 s have passed


class Engine(enum.StrEnum):
    TWINPOOL = "Twinpool"
    SGLANG = "SGLang"
    VLLM = "vLLM"


class Unfit(StartupError):
    """A worker that answers, and cannot be used. It stops a start, and is passed over later."""


@dataclass(frozen=True)
class Listed:
    """A worker as the operator named it."""

    id: str
    role: Role
    url: str
    host: str


class ServerInfo(msgspec.Struct, frozen=True):
    """What is read of SGLang's `/server_info`."""

    dp_size: Count | None = None
    attn_dp_size: Count | None = None
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: Port | None = None
    incremental_streaming_output: bool | None = None


@dataclass(frozen=True)
class Found:
    engine: Engine
    own: WorkerInfo | None = None
    server_info: ServerInfo = field(default_factory=ServerInfo)
    models: list[dict[str, Any]] = field(default_factory=list)  # another engine's `/v1/models`

    @property
    def is_ready(self) -> bool:
        own = self.own
        return own is None or (own.state is WorkerState.READY and own.fingerprint is not None)

    @property
    def model_name(self) -> str:
        return self.own.model_name if self.own else str(self.models[0].get("id"))


def listed_workers(settings: RouteSettings) -> list[Listed]:
    workers: dict[str, Listed] = {}
    for role, texts in ((Role.PREFILL, settings.prefill), (Role.DECODE, settings.decode)):
        for index, text in enumerate(texts):
            url, host = _parse(text, role)
            if url in workers:
                raise StartupError(f"The worker {url} is listed twice.")
            workers[url] = Listed(f"{role}-{index}", role, url, host)
    return list(workers.values())


def _parse(text: str, role: Role) -> tuple[str, str]:
    try:
        url = URL(text if "://" in text else f"http://{text}")
        is_plain = not (url.user or url.password or url.query_string or url.fragment)
        if url.scheme in ("http", "https") and url.host and is_plain and not url.host.isdigit():
            return str(url).rstrip("/"), url.host
    except ValueError:
        pass
    raise StartupError(f"Bad value for --{role}. Give a URL such as http://127.0.0.1:8001.")


def worker_session(settings: RouteSettings) -> aiohttp.ClientSession:
    key = settings.worker_key or next(iter(settings.api_key), None)
    return aiohttp.ClientSession(
        # The engines close a connection after 5 idle seconds, which a request must not race with.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"Authorization": f"Bearer {key}"} if key else None,
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=ASK_SECONDS),
    )


async def ask(
    session: aiohttp.ClientSession, worker: Listed, path: str, seconds: float = ASK_SECONDS
) -> bytes | None:
    """None means that it has no such route. Raises `ConnectionError` if it is not up."""
    timeout = aiohttp.ClientTimeout(total=seconds)
    try:
        async with session.get(worker.url + path, timeout=timeout, allow_redirects=False) as reply:
            status, body = reply.status, await reply.read()
    except aiohttp.ClientSSLError as error:
        raise Unfit(f"Cannot make a TLS connection to {worker.url}: {error}") from error
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ConnectionError from error
    if status in (401, 403):
        raise Unfit(f"{worker.url} refuses this router ({status}). Check --worker-key.")
    if status >= 500:
        raise ConnectionError
    return body if status == 200 else None


async def identify(session: aiohttp.ClientSession, worker: Listed) -> Found | None:
    """None means that it is not up."""
    try:
        server_info = _object(await ask(session, worker, "/server_info"))
        if "twinpool" in server_info:
            return Found(Engine.TWINPOOL, _own_info(worker, server_info["twinpool"]))
        listing = _object(await ask(session, worker, "/v1/models"))
        models = msgspec.convert(listing.get("data"), list[dict[str, Any]])
        owner = models[0].get("owned_by") if models else None
        await ask(session, worker, "/health", HEALTH_SECONDS)  # they answer the rest while starting
        if owner == "vllm":
            return Found(Engine.VLLM, models=models)
        if owner == "sglang":
            server_info = server_info or _object(await ask(session, worker, "/get_server_info"))
            return Found(
                Engine.SGLANG, server_info=msgspec.convert(server_info, ServerInfo), models=models
            )
    except ConnectionError:
        return None
    except msgspec.ValidationError:
        pass
    raise Unfit(f"{worker.url} is not a Twinpool, SGLang or vLLM worker.")


def _object(body: bytes | None) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body or b"", type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return {}


def _own_info(worker: Listed, info: Any) -> WorkerInfo:
    if not isinstance(info, dict) or info.get("protocol") != PROTOCOL_VERSION:
        raise Unfit(f"{worker.url} runs another version of Twinpool than this router.")
    return msgspec.convert(info, WorkerInfo)


def check_engine(worker: Listed, found: Found, engine: Engine) -> None:
    if found.engine is not engine:
        raise Unfit(
            f"{worker.url} is a {found.engine} worker among {engine} workers. "
            "KV moves only between workers of one engine."
        )
