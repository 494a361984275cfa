"""What `serve`, `route` and `worker` share: signals, the HTTP port, the dialects and the drain."""

import asyncio
import contextlib
import signal
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

import uvloop
from aiohttp import web

from engine_core.config.model import ModelConfig
from orchestrator.api.core.other_model import OtherEngineModel
from orchestrator.api.core.service import Service
from orchestrator.api.engine_wire.link import engine_wire, handshake_address
from orchestrator.api.http.access import Access
from orchestrator.api.http.listener import HttpListener
from orchestrator.api.http.monitoring import observe
from orchestrator.api.http.site import serving, set_up_logging, settle_collector
from orchestrator.api.http_app import build_app
from orchestrator.fronts.hub import Hub
from orchestrator.launch.downloads import fetch
from orchestrator.observability.monitor import Monitor
from orchestrator.observability.startup import monitoring
from orchestrator.router.channel import RankChannel
from orchestrator.router.contract import Pools
from orchestrator.router.policy.targets import Targets
from orchestrator.router.router import Router
from orchestrator.server.progress import Progress, curl_line
from orchestrator.text.chat_template import load_chat_templates
from orchestrator.text.template_file import check_template, read_template
from wire_protocol.config.settings import HttpOptions, ModelOptions, RouterOptions
from wire_protocol.errors import StartupError
from wire_protocol.request import Address

POLL_SECONDS = 0.05
_ONE_GROUP = RouterOptions(disaggregate="never")  # A worker's router drives only its own ranks.

HttpSettings = TypeVar("HttpSettings", bound=HttpOptions)
RouterSettings = TypeVar("RouterSettings", bound=RouterOptions)


class Server(ABC, Generic[HttpSettings]):
    """A process that serves HTTP until it is told to stop."""

    def __init__(self, settings: HttpSettings, listener: HttpListener) -> None:
        self._settings = settings
        self._listener = listener
        self._access = Access.of(settings, listener.loopback_only)
        self._chat_template = settings.chat_template and read_template(settings.chat_template)
        self._hf_overrides: dict[str, Any] | None = None  # The model was read with these.
        self._progress = Progress()
        self._monitor = Monitor()
        self._serving = False
        self._drain = asyncio.Event()
        self._cleanup = contextlib.AsyncExitStack()  # It runs last, safe from signals.

    def run(self) -> None:
        set_up_logging()
        with contextlib.suppress(asyncio.CancelledError):
            uvloop.run(self._run())

    @abstractmethod
    async def _serve(self) -> None: ...

    async def _run(self) -> None:
        try:
            with monitoring(self._monitor, self._settings.log_requests):
                async with self._cleanup:
                    work = asyncio.create_task(self._serve())
                    work.add_done_callback(lambda _: self._listener.sock.close())
                    self._handle_signals(work)
                    await work
        finally:
            self._progress.stop()

    def _handle_signals(self, work: asyncio.Task[None]) -> None:
        """Makes signals end only `work`, so that no number of them can cut the clean-up short."""

        def on_signal(number: signal.Signals) -> None:
            if number == signal.SIGTERM and self._serving:
                self._drain.set()
            elif not work.cancelling():
                work.cancel()
                self._progress.step("Stopping")

        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # It is ignored under nohup.
            numbers.append(signal.SIGHUP)
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)

    async def _read_model(
        self,
        model: str,
        options: ModelOptions,
        quantization: str | None = None,
        max_model_len: int | None = None,
    ) -> tuple[Path, ModelConfig]:
        folder = await fetch(model, weights=False, revision=options.revision)
        config = ModelConfig.load(folder, quantization, options.hf_overrides, max_model_len)
        self._hf_overrides = options.hf_overrides
        return folder, config

    def _router(self, channel: RankChannel, context_length: int, expected_ranks: int) -> Router:
        settings = self._settings
        routing = settings if isinstance(settings, RouterOptions) else _ONE_GROUP
        return Router(
            channel,
            disaggregate=routing.disaggregate,
            targets=Targets(routing.ttft_target, routing.gap_target, settings.request_timeout),
            context_length=context_length,
            expected_ranks=expected_ranks,
            monitor=self._monitor,
            tenant_count=len(set(settings.api_key)),
        )

    def _service(
        self, pools: Pools, folder: Path, config: ModelConfig | OtherEngineModel, default_name: str
    ) -> Service:
        name, *aliases = self._settings.served_model_name or [default_name]
        hosts, template = self._settings.image_hosts, self._chat_template
        service = Service(pools, folder, config, name, hosts, aliases, template)
        if template:
            check_template(service.chat)
        if self._has_chat(folder):
            self._progress.say(f"Tool calls: {service.chat.tool_summary}")
        return service

    def _has_chat(self, folder: Path) -> bool:
        return "default" in load_chat_templates(folder, self._chat_template)

    def _app(
        self, service: Service, extend: Callable[[web.Application], None] | None = None
    ) -> web.Application:
        app = build_app(service, self._access)
        if extend:
            extend(app)
        observe(app, self._monitor, service.pools.workers)
        return app

    def _http(self, app: web.Application) -> contextlib.AbstractAsyncContextManager[None]:
        return serving(app, self._listener.sock, self._listener.tls)

    async def _wait_until_ready(self, router: Router, check: Callable[[], Awaitable[str]]) -> None:
        """`check` says what the start is waiting for, or raises if the start has failed."""
        while not router.ready:
            if router.problem:
                raise StartupError(router.problem)
            self._progress.step(await check())
            await asyncio.sleep(POLL_SECONDS)

    async def _serve_until_told(self, router: Router, model_name: str, *, chat: bool) -> None:
        """Serves until SIGTERM, and then gives running requests their time to finish."""
        settle_collector()
        self._serving = True
        url, settings = self._listener.url, self._settings
        curl = curl_line(url, model_name, chat, bool(settings.api_key), settings.tls_cert)
        self._progress.show_ready(url, curl)
        await self._drain.wait()
        self._monitor.is_stopping = router.closing = True
        seconds = settings.drain_timeout
        self._progress.say(f"Stopping: running requests have {seconds:g} s to finish")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._is_busy(router):
                    await asyncio.sleep(POLL_SECONDS)

    def _is_busy(self, router: Router) -> bool:
        return router.busy


class RouterServer(Server[RouterSettings]):
    """A server that routes between pools, whoever starts their workers."""

    @contextlib.asynccontextmanager
    async def _dialects(
        self,
        router: Router,
        folder: Path,
        config: ModelConfig | OtherEngineModel,
        default_name: str,
        extend: Callable[[web.Application], None] | None = None,
    ) -> AsyncIterator[None]:
        """Opens the router and every port. The body brings the ranks up, and its exit serves."""
        service = self._service(router, folder, config, default_name)
        frontend = self._settings.engine_wire and handshake_address(self._settings.engine_wire)
        hub = None
        if self._settings.routers > 1:
            hub = Hub(router, service, folder, self._listener, self._settings, self._hf_overrides)
        http = hub.open() if hub else self._http(self._app(service, extend))
        # The router closes first, so that clients are told why their requests ended.
        async with http, self._grpc(service), router:
            yield
            if hub:
                await hub.until_up()
            async with engine_wire(service, frontend) if frontend else contextlib.nullcontext():
                chat = self._has_chat(folder)
                await self._serve_until_told(router, service.model_name, chat=chat)

    @contextlib.asynccontextmanager
    async def _grpc(self, service: Service) -> AsyncIterator[None]:
        if (held := self._listener.grpc_sock) is None:
            yield
            return
        try:
            from orchestrator.api.grpc_app import serve_grpc
        except ModuleNotFoundError as error:
            raise StartupError("--grpc-port needs: pip install 'twinpool[grpc]'") from error
        with held:
            address = Address(*held.getsockname()[:2])
        async with serve_grpc(service, self._settings, address):
            self._progress.say(f"gRPC at {address}")
            yield
