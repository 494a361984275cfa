"""Keeps a child process running for each rank."""

import asyncio
import contextlib
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from wire_protocol.errors import StartupError
from wire_protocol.ranks import RankSettings

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
RESTART_SECONDS = 2.0  # between starts, which paces a rank that keeps failing


class RankProcess:
    def __init__(self, settings: RankSettings, secret: bytes) -> None:
        self._settings = settings
        self._secret = secret
        self._start()

    def check_start(self) -> None:
        if reason := self._why_ended():
            raise StartupError(f"Rank {self._settings.dp_rank} could not start. {reason}")

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if reason := self._why_ended():
                log.warning("restarting rank %d, which ended. %s", self._settings.dp_rank, reason)
                self.close()
                await asyncio.sleep(self._started + RESTART_SECONDS - time.monotonic())
                self._start()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()

    def _start(self) -> None:
        threads = str(self._settings.threads)
        self._started = time.monotonic()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "worker_host.process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[
                2
            ],  # so that it imports this code, and no file of the user's
            env=os.environ | {"OMP_NUM_THREADS": threads, "NUMBA_NUM_THREADS": threads},
            process_group=0,  # out of the reach of Ctrl-C
        )
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(msgspec.json.encode((self._settings, self._secret)) + b"\n")
            self._process.stdin.flush()

    def _why_ended(self) -> str | None:
        if (status := self._process.poll()) is None:
            return None
        assert self._process.stdout
        reason: str = self._process.stdout.read().decode(errors="replace")
        return reason or f"Its status was {status}. It may have run out of memory."
