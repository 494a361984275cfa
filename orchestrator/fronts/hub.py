"""Starts the fronts, replaces any that dies or hangs, and ends them."""

import asyncio
import contextlib
import logging
import secrets
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from aiohttp import web

from orchestrator import tenants
from orchestrator.api.core.service import Service
from orchestrator.api.http.access import Access
from orchestrator.api.http.listener import HttpListener
from orchestrator.api.http.monitoring import observe
from orchestrator.api.http.site import FLUSH_SECONDS, serving
from orchestrator.api.http_app import build_app
from orchestrator.fronts.acceptor import Acceptor, new_fd_socket_pair
from orchestrator.fronts.channel import (
    AbortRequests,
    Channel,
    ContextLength,
    FrontSetup,
    Ping,
    ToHub,
    encode,
)
from orchestrator.fronts.front_proxy import FrontProxy
from orchestrator.fronts.relay import as_relayed_tenant
from orchestrator.observability.metrics import FrontState
from orchestrator.router.router import Router
from wire_protocol.config.settings import RouterOptions
from wire_protocol.errors import StartupError
from wire_protocol.loopback import LOOPBACK
from wire_protocol.request import Address

log = logging.getLogger(__name__)

PING_SECONDS = 1.0
SLOW_SECONDS = 1.0  # A front that is this slow to answer a ping gets no new connections.
HUNG_SECONDS = 60.0  # A front this slow is killed. It allows for a start on a busy host.
RESTART_SECONDS = 0.5
EXIT_SECONDS = 3 * FLUSH_SECONDS


class _Front:
    """Supervises one front process, and restarts it when it ends."""

    def __init__(
        self, number: int, router: Router, acceptor: Acceptor, setup: Callable[..., FrontSetup]
    ) -> None:
        self.state = FrontState(number)
        self.proxy: FrontProxy | None = None
        self.has_started: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._router = router
        self._acceptor = acceptor
        self._setup = setup

    async def keep_running(self) -> None:
        try:
            while True:
                status = await self._run_process()
                if not self.has_started.done():
                    return
                log.warning("front %d ended with status %d", self.state.number, status)
                self.state.restarts += 1
                await asyncio.sleep(RESTART_SECONDS)
        finally:
            self._tell_start(False)

    async def _run_process(self) -> int:
        ours, theirs = socket.socketpair()
        channel = await Channel.over(ours, msgspec.msgpack.Decoder(list[ToHub]))
        fd_socket, their_fd_socket = new_fd_socket_pair()
        with contextlib.closing(channel), fd_socket:
            try:
                process = self._spawn(theirs, their_fd_socket)
            except OSError as error:
                log.error("cannot start front %d: %s", self.state.number, error)
                return 1
            self.proxy = proxy = FrontProxy(self._router, channel)
            self.state.pid, self.state.open_requests = process.pid, proxy.requests
            watch = asyncio.create_task(self._watch(proxy, process, fd_socket))
            try:
                await proxy.listen()
            except Exception:
                log.exception("lost the channel to front %d", self.state.number)
            finally:
                watch.cancel()
                self._acceptor.exclude(fd_socket)
                fd_socket.close()
                self.proxy = self.state.pid = None
                channel.finish()
                await _reap(process)
        return process.returncode

    def _spawn(self, channel: socket.socket, fd_socket: socket.socket) -> subprocess.Popen[bytes]:
        with channel, fd_socket:
            length = self._router.context_length
            setup = self._setup(
                channel=channel.fileno(), fd_socket=fd_socket.fileno(), context_length=length
            )
            process = subprocess.Popen(
                [sys.executable, "-m", "orchestrator.fronts.process"],
                stdin=subprocess.PIPE,
                pass_fds=(setup.channel, setup.fd_socket),
                cwd=Path(__file__).parents[2],  # so that it imports no file of the user's
                start_new_session=True,  # out of the reach of Ctrl-C
            )
        assert process.stdin
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(encode(setup))
        return process

    async def _watch(
        self, proxy: FrontProxy, process: subprocess.Popen[bytes], fd_socket: socket.socket
    ) -> None:
        try:
            while await self._answers(proxy, fd_socket):
                self._acceptor.include(fd_socket)
                self._tell_start(True)
                await asyncio.sleep(PING_SECONDS)
        except TimeoutError:
            log.error("front %d has not answered for %g s", self.state.number, HUNG_SECONDS)
            process.kill()

    async def _answers(self, proxy: FrontProxy, fd_socket: socket.socket) -> bool:
        """Pings the front, and returns False if it has gone."""
        slow = asyncio.get_running_loop().call_later(
            SLOW_SECONDS, self._acceptor.exclude, fd_socket
        )
        try:
            async with asyncio.timeout(HUNG_SECONDS):
                return await proxy.ask(Ping()) is not None
        finally:
            slow.cancel()

    def _tell_start(self, is_up: bool) -> None:
        if not self.has_started.done():
            self.has_started.set_result(is_up)


async def _reap(process: subprocess.Popen[bytes]) -> None:
    try:
        await asyncio.to_thread(process.wait, EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        pass
    finally:
        process.kill()
        process.wait()


class Hub:
    def __init__(
        self,
        router: Router,
        service: Service,
        folder: Path,
        listener: HttpListener,
        settings: RouterOptions,
        hf_overrides: dict[str, Any] | None = None,
    ) -> None:
        self._router = router
        self._service = service
        self._listening = listener.sock
        self._acceptor = Acceptor()
        self._key = secrets.token_hex(32)
        self._sock = socket.create_server((LOOPBACK, 0))  # for what the fronts relay
        files = filter(None, (settings.tls_cert, settings.tls_key))
        setup = partial(
            FrontSetup,
            pem=b"\n".join(Path(file).read_bytes() for file in files) or None,
            access=Access.of(settings, listener.loopback_only),
            hub_url=f"http://{Address(*self._sock.getsockname())}",
            hub_key=self._key,
            folder=str(folder.absolute()),
            hf_overrides=hf_overrides,
            chat_template=service.chat_template,
            model_names=service.model_names,
            image_hosts=settings.image_hosts,
        )
        self._fronts = [_Front(n, router, self._acceptor, setup) for n in range(settings.routers)]
        router.monitor.metrics.fronts.states = [front.state for front in self._fronts]
        router.on_context_length = self._tell_context_length
        service.abort_in_fronts = self._abort

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """The fronts start while the caller goes on. `until_up` waits for them."""
        tasks = [asyncio.create_task(front.keep_running()) for front in self._fronts]
        tasks.append(asyncio.create_task(self._acceptor.accept_for_ever(self._listening)))
        try:
            async with serving(self._app(), self._sock, None):
                yield
        finally:
            self._sock.close()
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def until_up(self) -> None:
        if not all(await asyncio.gather(*(front.has_started for front in self._fronts))):
            raise StartupError("A front process of --routers could not start. See the lines above.")

    def _app(self) -> web.Application:
        """Builds the app for relayed requests. Fronts check clients' keys and count responses."""
        key = self._key
        app = build_app(self._service, Access((key,), key, loopback_only=False))
        app.middlewares.append(as_relayed_tenant)
        observe(app, self._router.monitor, self._router.workers, counts_responses=False)
        return app

    def _proxies(self) -> list[FrontProxy]:
        return [front.proxy for front in self._fronts if front.proxy]

    def _tell_context_length(self, tokens: int) -> None:
        for proxy in self._proxies():
            proxy.channel.send(ContextLength(tokens))

    async def _abort(self, rid: str | None) -> int:
        question = AbortRequests(rid, tenants.current())
        counts = await asyncio.gather(*(proxy.ask(question) for proxy in self._proxies()))
        return sum(filter(None, counts))
