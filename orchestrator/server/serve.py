"""`twinpool serve`: the router, with both pools on Ray."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator
from pathlib import Path

from orchestrator.backends.discovery import BACKENDS, Discovery, worker_session
from orchestrator.backends.twinpool.channel import MailboxChannel
from orchestrator.backends.twinpool.membership import cluster_secret
from orchestrator.launch.autoscaler import Scaler
from orchestrator.launch.downloads import with_commits, with_local_models
from orchestrator.launch.draft_model import read_draft
from orchestrator.launch.engines.contract import EngineLauncher
from orchestrator.launch.engines.registry import LAUNCHERS
from orchestrator.launch.engines.starts import GroupStarts
from orchestrator.launch.ray.deployment import RETRY_SECONDS, Deployment
from orchestrator.launch.ray.liveness import RayletLost, RayLost
from orchestrator.router.policy.thresholds import SHRINK_SECONDS
from orchestrator.router.router import Router
from orchestrator.server.discovering import DiscoveringServer
from orchestrator.server.engine_pools import EnginePools, route_settings
from wire_protocol.config.settings import ClusterOptions, ServeSettings
from wire_protocol.errors import StartupError
from wire_protocol.ranks import Role

log = logging.getLogger(__name__)

SCALING_SECONDS = 0.5
OTHER_ENGINES = "vLLM or SGLang may run this model: see --engine."


class RayServer(DiscoveringServer[ServeSettings]):
    async def _serve(self) -> None:
        # Whatever can be refused is refused before the weights are downloaded.
        if launcher := LAUNCHERS.get(self._settings.engine):
            launcher.check(self._settings)
        deployment = await self._cleanup.enter_async_context(Deployment(self._settings))
        settings = await with_commits(self._settings)
        if launcher:
            pools = self._engine_pools(deployment, settings, launcher)
        else:
            pools = self._own_pools(deployment, settings)
        async with pools as router:
            self._cleanup.callback(asyncio.create_task(self._scale(deployment, router)).cancel)
            watcher = asyncio.create_task(self._drain_without_ray(deployment, router))
            self._cleanup.callback(watcher.cancel)
        if watcher.done() and (loss := watcher.result()):
            raise loss

    @contextlib.asynccontextmanager
    async def _own_pools(
        self, deployment: Deployment, settings: ServeSettings
    ) -> AsyncIterator[Router]:
        """Yields once Twinpool's ranks are ready. Leaving it serves until the server is stopped."""
        try:
            folder, config = await self._read_model(
                settings.model, settings, settings.quantization, settings.max_model_len
            )
        except StartupError as error:
            raise StartupError(f"{error} {OTHER_ENGINES}") from error
        await deployment.plan(config, await read_draft(settings, folder, config))
        layout = deployment.layout
        chosen = settings.cluster_secret or secrets.token_hex(32)
        secret = cluster_secret(ClusterOptions(cluster_secret=chosen))
        channel = MailboxChannel(deployment.host, secret)
        router = self._router(channel, layout.context_length, layout.ranks)
        async with self._dialects(router, folder, config, settings.model):
            # On a shared cluster, each node fetches its own copy.
            options = await with_local_models(settings) if deployment.private else settings
            self._progress.say(f"Listening at {self._listener.url}")
            self._show_plan(deployment)
            await deployment.start_ranks(options, router.address, secret)
            await self._wait_until_ready(router, lambda: _check_start(deployment, router))
            self._progress.show_links(router.links())
            yield router

    @contextlib.asynccontextmanager
    async def _engine_pools(
        self, deployment: Deployment, settings: ServeSettings, launcher: EngineLauncher
    ) -> AsyncIterator[Router]:
        """Does the same for vLLM or SGLang, which read the model for themselves."""
        await deployment.plan(None)
        key = secrets.token_hex(32)
        routing = route_settings(settings, deployment, key)
        session = await self._cleanup.enter_async_context(worker_session(routing))
        groups = deployment.layout.groups
        backends = [backend for backend in BACKENDS if backend.name == launcher.name]
        discovery = Discovery(routing, session, {g.role for g in groups}, backends, len(groups))
        engines = EnginePools(deployment, discovery, settings.max_num_seqs)
        directory = str(Path.cwd()) if deployment.private else None
        starts = GroupStarts(
            settings, deployment.bounds.fullest, self._chat_template, key, directory
        )
        self._show_plan(deployment)
        await deployment.start_engines(launcher, starts)
        async with self._routing(discovery, engines.check_start) as router:
            self._cleanup.callback(asyncio.create_task(engines.follow()).cancel)
            yield router

    def _show_plan(self, deployment: Deployment) -> None:
        if all(group.role is Role.DECODE for group in deployment.layout.groups):
            self._progress.say("No prefill pool: each decode group does both phases")
        self._progress.show_layout(deployment.layout)
        self._progress.step("Starting Ray" if deployment.private else "Asking Ray for workers")

    async def _drain_without_ray(self, deployment: Deployment, router: Router) -> RayLost | None:
        """Drains once Ray is lost. Returns the loss, unless the server was stopping anyway."""
        loss = await asyncio.shield(deployment.lost)
        was_stopping = self._drain.is_set()
        self._drain.set()
        if deployment.private and isinstance(loss, RayletLost):  # No rank is left to wait for.
            router.closing = True
            router.end_requests()
        return None if was_stopping else loss

    async def _scale(self, deployment: Deployment, router: Router) -> None:
        """Resizes the pools, and replaces groups that are frozen or whose node is leaving."""
        delay = self._settings.scale_down_delay or SHRINK_SECONDS
        pools = deployment.bounds.pools
        scaler = Scaler(router.lifecycle, router.begin_drain, pools, delay, time.monotonic())
        while not router.closing:
            try:
                evicted = await deployment.evicted()
                changes = scaler.decide(time.monotonic(), evicted)
                await deployment.apply(changes)
                await deployment.mend(router.live_ranks, router.fleet.frozen())
            except RayLost:
                return
            except Exception:
                log.exception("could not resize the pools, and will try again")
                await asyncio.sleep(RETRY_SECONDS)
                continue
            for name in changes.stop:
                self._progress.say(f"Gave {name} back to Ray")
            for name in changes.start:
                self._progress.say(f"Asked Ray for {name}")
            await asyncio.sleep(SCALING_SECONDS)


async def _check_start(deployment: Deployment, router: Router) -> str:
    if missing := await deployment.check_start():
        return f"Waiting for Ray to find {missing}"
    if (joined := len(router.workers())) < (ranks := deployment.layout.ranks):
        return f"Loading the model: {joined} of {ranks} ranks are up"
    return "Moving KV between the pools"
