"""`twinpool worker`: starts a worker's ranks and its ports, and stops them again."""

import asyncio
import ipaddress
import os
import socket
from dataclasses import replace
from pathlib import Path

from orchestrator.api.http.listener import bind
from orchestrator.backends.twinpool.membership import (
    WorkerInfo,
    advertised_address,
    cluster_secret,
    secret_tag,
)
from orchestrator.launch.downloads import with_commits, with_local_models
from orchestrator.launch.draft_model import read_draft
from orchestrator.launch.hardware import detect_machine
from orchestrator.launch.layout import Layout
from orchestrator.launch.processes import RankProcess
from orchestrator.launch.rank_settings import rank_settings
from orchestrator.router.fleet import State
from orchestrator.router.router import Router
from orchestrator.server.base import Server
from orchestrator.standalone.channel import WorkerChannel
from orchestrator.standalone.pools import WorkerPools
from orchestrator.standalone.routes import add_worker_routes
from orchestrator.standalone.share import parse_cores, plan_worker, takes_half
from wire_protocol.config.settings import EngineOptions, WorkerSettings
from wire_protocol.errors import StartupError
from wire_protocol.ranks import PROTOCOL_VERSION
from wire_protocol.request import Address
from wire_protocol.rooms import DEFAULT_BOOTSTRAP_PORT


class WorkerServer(Server[WorkerSettings]):
    _channel: WorkerChannel
    _folder: Path

    async def _serve(self) -> None:
        settings, progress = self._settings, self._progress
        if settings.cores and settings.cores != "all":
            os.sched_setaffinity(0, parse_cores(settings.cores, os.sched_getaffinity(0)))
        self._secret = cluster_secret(settings)
        host = self._listener.sock.getsockname()[0]
        with self._hold_bootstrap_port(host) as held:
            bootstrap = Address(self._advertised(host), held.getsockname()[1])
            settings = self._settings = await with_commits(settings)
            self._folder, config = await self._read_model(
                settings.model, settings, settings.quantization, settings.max_model_len
            )
            draft = await read_draft(settings, self._folder, config)
            machine = detect_machine()
            layout = plan_worker(settings, config, machine, draft)
            channel = self._channel = WorkerChannel(settings, host, bootstrap, self._secret)
            router = channel.router = self._router(channel, layout.context_length, settings.dp_size)
            pools = WorkerPools(settings, channel)
            service = self._service(pools, self._folder, config, settings.model)
            self._model_name = service.model_name
            app = self._app(service)
            add_worker_routes(app, channel, pools.legs, self._describe, self._folder)
        async with self._http(app), router:
            progress.say(f"Listening at {self._listener.url}")
            progress.say(f"Bootstrap at {bootstrap}")
            progress.show_layout(layout)
            if takes_half(settings, machine):
                progress.say("This is half of the machine. Take all of it with --cores all")
            await self._start_ranks(await with_local_models(settings), layout)
            chat = self._has_chat(self._folder)
            await self._serve_until_told(router, self._model_name, chat=chat)

    def _is_busy(self, router: Router) -> bool:
        return not self._channel.may_leave if self._channel.is_claimed else router.busy

    def _hold_bootstrap_port(self, host: str) -> socket.socket:
        port = self._settings.bootstrap_port
        if port is None:
            port = DEFAULT_BOOTSTRAP_PORT if self._settings.role == "prefill" else 0
        family = self._listener.sock.family
        return bind(family, (host, port), Address(host, port), "--bootstrap-port")

    def _advertised(self, host: str) -> str:
        if ipaddress.ip_address(host).is_unspecified:
            return advertised_address(self._settings)
        if self._settings.advertise_host and advertised_address(self._settings) != host:
            raise StartupError(f"--advertise-host is not {host}, where --host listens.")
        return host

    async def _start_ranks(self, options: EngineOptions, layout: Layout) -> None:
        (group,), channel, router = layout.groups, self._channel, self._channel.router
        ranks: list[RankProcess] = []
        group = replace(group, id=group.role)  # A router that claims the group renames it.
        for settings in rank_settings(options, layout, group, channel.address):
            ranks.append(RankProcess(settings, self._secret))
            self._cleanup.callback(ranks[-1].close)

        async def check() -> str:
            for rank in ranks:
                rank.check_start()
            return f"Loading the model: {len(channel.beats)} of {layout.ranks} ranks are up"

        await self._wait_until_ready(router, check)
        for rank in ranks:
            self._cleanup.callback(asyncio.create_task(rank.keep_alive(router.fleet.frozen)).cancel)

    def _describe(self) -> WorkerInfo:
        channel, model = self._channel, self._settings.model
        state = State.READY if self._serving else State.STARTING
        return WorkerInfo(
            protocol=PROTOCOL_VERSION,
            incarnation=channel.incarnation,
            state=State.DRAINING if channel.router.closing else state,
            secret_tag=secret_tag(self._secret),
            bootstrap=channel.address,
            router=channel.claim.incarnation if channel.is_claimed else None,
            model=str(self._folder) if Path(model).expanduser().is_dir() else model,
            revision=self._settings.revision,
            hf_overrides=self._settings.hf_overrides,
            model_name=self._model_name,
            fingerprint=next((beat.peer.fingerprint for beat in channel.beats), None),
            context_length=channel.router.context_length,
            dp_size=self._settings.dp_size,
        )
