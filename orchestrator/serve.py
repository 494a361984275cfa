"""`twinpool serve`: starts the router and both pools, and stops them again."""

import asyncio
import contextlib
import gc
import logging
import secrets
import signal
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvloop
from aiohttp import web

from engine_core.model_config import ModelConfig
from engine_core.model_files import fetch_model
from orchestrator.api.app import build_app
from orchestrator.api.service import Service
from orchestrator.cluster.deployment import Deployment
from orchestrator.listener import BACKLOG, HttpListener
from orchestrator.observability.monitor import Monitor
from orchestrator.observability.routes import observe
from orchestrator.observability.startup import monitoring
from orchestrator.progress import Progress
from orchestrator.routing.router import Router
from orchestrator.routing.targets import Targets
from orchestrator.text.chat_template import load_chat_templates
from wire_protocol.errors import StartupError
from wire_protocol.request import Address
from wire_protocol.settings import ServeSettings

DRAIN_SECONDS = 25.0  # within the 30 s that Kubernetes allows by default
FLUSH_SECONDS = 1.0  # for answers that are complete but not yet sent
POLL_SECONDS = 0.05


def run_server(settings: ServeSettings, listener: HttpListener) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    with contextlib.suppress(asyncio.CancelledError):
        uvloop.run(Server(settings, listener).run())


class Server:
    def __init__(self, settings: ServeSettings, listener: HttpListener) -> None:
        self._settings = settings
        self._listener = listener
        self._model_name = settings.served_model_name or settings.model
        self._progress = Progress()
        self._monitor = Monitor()
        self._serving = False
        self._drain = asyncio.Event()

    async def run(self) -> None:
        try:
            with monitoring(self._monitor, self._settings.log_requests):
                async with Deployment(self._settings) as deployment:
                    work = asyncio.create_task(self._serve(deployment))
                    self._handle_signals(work)
                    await work
        finally:
            self._progress.stop()

    def _handle_signals(self, work: asyncio.Task[None]) -> None:
        """A signal ends only `work`, so no number of them can cut the clean-up short."""

        def on_signal(number: signal.Signals) -> None:
            if number == signal.SIGTERM and self._serving:
                self._drain.set()
            elif not work.cancelling():
                work.cancel()
                self._progress.step("Stopping")

        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        for number in numbers:
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)

    async def _serve(self, deployment: Deployment) -> None:
        settings, progress = self._settings, self._progress
        # Whatever can be refused is refused before the weights are downloaded.
        folder = await _fetch(settings.model, weights=False)
        config = ModelConfig.load(folder)
        self._monitor.kv_bytes_per_token = config.kv_bytes_per_token
        await deployment.plan(config)
        layout = deployment.layout
        secret = secrets.token_bytes(32)
        router = Router(
            host=deployment.host,
            secret=secret,
            disaggregate=settings.disaggregate,
            targets=Targets(settings.ttft_target, settings.gap_target, settings.request_timeout),
            context_length=layout.context_length,
            expected_ranks=layout.ranks,
            monitor=self._monitor,
        )
        service = Service(router, folder, config, self._model_name)
        # The router closes first, so that clients are told why their requests ended.
        async with self._http(service), self._grpc(service), router:
            if deployment.private:  # on a shared cluster, each node fetches its own
                folder = await _fetch(settings.model, weights=True)
            progress.say(f"Listening at {self._listener.url}")
            progress.show_layout(layout)
            progress.step("Starting Ray" if deployment.private else "Asking Ray for workers")
            await deployment.start(folder, router.address, secret)
            await self._wait_until_ready(deployment, router)
            gc.freeze()  # so that no later collection walks all that was imported
            self._serving = True
            progress.show_ready(
                self._listener.url,
                self._model_name,
                chat="default" in load_chat_templates(folder),
                needs_key=settings.api_key is not None,
                certificate=settings.tls_cert,
            )
            await self._drain.wait()
            await self._finish_requests(router)

    @contextlib.asynccontextmanager
    async def _http(self, service: Service) -> AsyncIterator[None]:
        app = build_app(
            service,
            api_key=self._settings.api_key,
            admin_key=self._settings.admin_key,
            loopback_only=self._listener.loopback_only,
        )
        observe(app, self._monitor, service.pools.workers)
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=FLUSH_SECONDS
        )
        await runner.setup()
        try:
            sock, tls = self._listener.sock, self._listener.tls
            await web.SockSite(runner, sock, backlog=BACKLOG, ssl_context=tls).start()
            yield
        finally:
            await runner.cleanup()

    @contextlib.asynccontextmanager
    async def _grpc(self, service: Service) -> AsyncIterator[None]:
        if (held := self._listener.grpc_sock) is None:
            yield
            return
        try:
            from orchestrator.api.rpc.server import serve_grpc
        except ModuleNotFoundError as error:
            raise StartupError("--grpc-port needs: pip install 'twinpool[grpc]'") from error
        with held:
            address = Address(*held.getsockname()[:2])
        async with serve_grpc(service, self._settings, address):
            self._progress.say(f"gRPC at {address}")
            yield

    async def _wait_until_ready(self, deployment: Deployment, router: Router) -> None:
        ranks = deployment.layout.ranks
        while not router.ready:
            if router.problem:
                raise StartupError(router.problem)
            if missing := await deployment.check_start():
                self._progress.step(f"Waiting for Ray to find {missing}")
            elif (joined := len(router.workers())) < ranks:
                self._progress.step(f"Loading the model: {joined} of {ranks} ranks are up")
            else:
                self._progress.step("Moving KV between the pools")
            await asyncio.sleep(POLL_SECONDS)

    async def _finish_requests(self, router: Router) -> None:
        router.closing = True
        self._progress.say(f"Stopping: running requests have {DRAIN_SECONDS:g} s to finish")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                while router.busy:
                    await asyncio.sleep(POLL_SECONDS)


async def _fetch(model: str, weights: bool) -> Path:
    """Not on the loop's own threads, which it waits for: Ctrl-C abandons a download."""
    thread = ThreadPoolExecutor(1, "download")
    fetched = thread.submit(fetch_model, model, weights)
    thread.shutdown(wait=False)
    return await asyncio.wrap_future(fetched)
