"""`twinpool serve`: the router, with both pools on Ray. What `route` shares is in `server.py`."""

import asyncio
import secrets

from orchestrator.cluster.deployment import Deployment
from orchestrator.routing.router import Router
from orchestrator.server import POLL_SECONDS, RouterServer, fetch
from wire_protocol.errors import StartupError
from wire_protocol.settings import ServeSettings


class RayServer(RouterServer[ServeSettings]):
    async def _serve(self) -> None:
        settings, progress = self._settings, self._progress
        deployment = await self._cleanup.enter_async_context(Deployment(settings))
        # Whatever can be refused is refused before the weights are downloaded.
        folder, config = await self._read_model(settings.model)
        await deployment.plan(config)
        layout = deployment.layout
        secret = secrets.token_bytes(32)
        router = self._router(deployment.host, secret, layout.context_length, layout.ranks)
        model_name = settings.served_model_name or settings.model
        async with self._dialects(router, folder, config, model_name):
            if deployment.private:  # on a shared cluster, each node fetches its own
                folder = await fetch(settings.model, weights=True)
            progress.say(f"Listening at {self._listener.url}")
            progress.show_layout(layout)
            progress.step("Starting Ray" if deployment.private else "Asking Ray for workers")
            await deployment.start(folder, router.address, secret)
            await self._wait_until_ready(deployment, router)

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
