"""A router in this process, with ranks in processes of their own and no Ray."""

import contextlib
import secrets
import subprocess
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from engine_core.config.model import ModelConfig
from orchestrator.backends.twinpool.channel import MailboxChannel
from orchestrator.router.policy.targets import Targets
from orchestrator.router.router import Router
from tests.support.cluster import until
from wire_protocol.ranks import RankSettings, Role
from worker_host.distributed.tp_processes import start_process, why_ended

START_SECONDS = 300  # On a card, the stage's own deadline comes first.


class Ranks:
    """One rank for each role, with random weights. When emulated, they are CPU ranks."""

    def __init__(self, folder: Path, roles: list[Role], emulated: bool, **settings: Any) -> None:
        self._secret = secrets.token_bytes(32)
        self._roles = roles
        self._settings = settings | {"model": str(folder), "device": "cpu" if emulated else "cuda"}
        self._processes: dict[Role, subprocess.Popen[bytes]] = {}
        self.router = Router(
            MailboxChannel("127.0.0.1", self._secret),
            disaggregate="always" if len(roles) > 1 else "never",
            targets=Targets(),
            context_length=ModelConfig.load(folder).max_positions,
            expected_ranks=len(roles),
        )

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Router]:
        async with self.router:
            try:
                for role in self._roles:
                    self.start(role)
                await self.until(lambda: self.router.ready)
                yield self.router
            finally:
                self.router.closing = True
                for role in list(self._processes):
                    self.kill(role)

    def start(self, role: Role) -> None:
        settings = RankSettings(
            group=role,
            role=role,
            router=self.router.address,
            threads=1,
            gpu_share=1 / len(self._roles),
            dummy_weights=True,
            **self._settings,
        )
        self._processes[role] = start_process(settings, self._secret)

    def kill(self, role: Role) -> None:
        self._processes.pop(role).kill()

    def have_joined(self) -> bool:
        """Whether the router knows these very processes, and KV has crossed between them."""
        known = {each["pid"] for each in self.router.workers() if each["state"] == "ready"}
        return known == {each.pid for each in self._processes.values()} and any(self.router.links())

    def check(self) -> None:
        """Raises if a rank has ended without being killed."""
        for role, process in self._processes.items():
            if process.poll() is not None:
                raise RuntimeError(f"The {role} rank ended. {why_ended(process)}")

    async def until(self, condition: Callable[[], object], seconds: float = START_SECONDS) -> None:
        def holds() -> object:
            self.check()
            if problem := self.router.problem:
                raise RuntimeError(problem)
            return condition()

        await until(holds, seconds)
