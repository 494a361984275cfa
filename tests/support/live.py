"""The real HTTP app over real ranks in this process, for clients that block."""

import contextlib

from aiohttp import web

from engine_core.config.model import ModelConfig
from orchestrator.api.core.service import Service
from orchestrator.api.http.access import Access
from orchestrator.api.http.monitoring import observe
from orchestrator.api.http_app import build_app
from tests.support.cluster import cluster
from tests.support.loops import background_loop, blocking, run_threadsafe
from tests.support.scripted_pools import HttpEndpoint

MODEL_NAME = "tiny"


class LiveEndpoint(HttpEndpoint):
    """`pools` is the real router, which only `run` and `enter` may touch."""

    def __init__(self, service, port, loop):
        super().__init__(service, port, api_key=None)
        self.url = f"http://127.0.0.1:{port}"
        self._loop = loop

    def run(self, coroutine):
        """Runs it on the server's loop."""
        return run_threadsafe(self._loop, coroutine)

    def enter(self, context):
        """An asynchronous context manager, such as a gRPC server, as a blocking one."""
        return blocking(context, self._loop)

    def post(self, path, body):
        answer = self.call(path, body)
        assert answer.status == 200, answer.body
        return answer.json


@contextlib.contextmanager
def live_endpoint(folder, keys=(), **settings):
    """`settings` are those of `cluster`. On leaving, it checks that no page is still held."""
    with (
        background_loop() as loop,
        blocking(cluster(folder, tenant_count=len(keys), **settings), loop) as router,
    ):
        service = Service(router, folder, ModelConfig.load(folder), MODEL_NAME)
        with blocking(_site(service, keys), loop) as port:
            endpoint = LiveEndpoint(service, port, loop)
            with endpoint.client:
                yield endpoint


@contextlib.asynccontextmanager
async def _site(service, keys):
    app = build_app(service, Access(keys))
    observe(app, service.pools.monitor, service.pools.workers)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
