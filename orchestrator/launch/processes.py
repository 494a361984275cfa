"""Keeps a child process running for each rank."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from wire_protocol.errors import StartupError
from wire_protocol.ranks import Heartbeat, RankSettings
from worker_host.distributed.tp_processes import start_process, why_ended

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
RESTART_SECONDS = 2.0  # Starts are this far apart, which paces a rank that keeps failing.


class RankProcess:
    def __init__(self, settings: RankSettings, secret: bytes) -> None:
        self._settings = settings
        self._secret = secret
        self._start()

    def check_start(self) -> None:
        if reason := self._why_ended():
            raise StartupError(f"Rank {self._settings.dp_rank} could not start. {reason}")

    async def keep_alive(self, frozen: Callable[[], list[Heartbeat]]) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            is_frozen = any(beat.leader_pid == self._process.pid for beat in frozen())
            if reason := self._why_ended() or (is_frozen and "It was frozen."):
                log.warning("restarting rank %d, which ended. %s", self._settings.dp_rank, reason)
                self._process.kill()
                while self._process.poll() is None:  # A process stuck in a driver dies slowly.
                    await asyncio.sleep(POLL_SECONDS)
                self.close()
                await asyncio.sleep(self._started + RESTART_SECONDS - time.monotonic())
                self._start()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()

    def _start(self) -> None:
        self._started = time.monotonic()
        self._process = start_process(self._settings, self._secret)

    def _why_ended(self) -> str | None:
        return None if self._process.poll() is None else why_ended(self._process)
