"""The processes that step together. The first starts the others, and they all end as one."""

import os
import queue
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from itertools import combinations
from pathlib import Path
from typing import Self, TypeVar

import msgspec
from msgspec.structs import replace

from bootstrap.peer_files import path_for_peers
from engine_core.distributed.sharding import Shard
from wire_protocol.errors import RankError, StartupError
from wire_protocol.ranks import RankSettings, TpSockets

T = TypeVar("T")

LANES = 12  # A follower has this many sockets for copies and probes, and one more for steps.
POLL_SECONDS = 0.1


def start_process(settings: RankSettings, secret: bytes) -> subprocess.Popen[bytes]:
    """Runs `worker_host.process`, which ends when this process does."""
    threads = str(settings.threads)
    environment = os.environ | {"OMP_NUM_THREADS": threads, "NUMBA_NUM_THREADS": threads}
    if settings.gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(settings.gpus)
    process = subprocess.Popen(
        [sys.executable, "-m", "worker_host.process"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=_sockets(settings.tp_sockets),
        cwd=Path(__file__).parents[2],  # It then imports this code, and no file of the user's.
        env=environment,
        process_group=0,  # This puts it out of the reach of Ctrl-C.
    )
    # It starts in another directory.
    if settings.draft_model and Path(settings.draft_model).is_dir():
        settings = replace(settings, draft_model=str(Path(settings.draft_model).resolve()))
    assert process.stdin
    with suppress(BrokenPipeError):
        process.stdin.write(msgspec.json.encode((settings, secret)) + b"\n")
        process.stdin.flush()
    return process


def why_ended(process: subprocess.Popen[bytes]) -> str:
    """Waits for the process to end, and returns the reason that it gave."""
    assert process.stdout
    reason: str = process.stdout.read().decode(errors="replace")
    return reason or f"Its status was {process.wait()}. It may have run out of memory."


class TpProcesses:
    """Starts a group's other processes. It does nothing in those, or in a group of one."""

    def __init__(self, settings: RankSettings, secret: bytes) -> None:
        self.own_settings = settings
        self._secret = secret
        self._reasons: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        settings = self.own_settings
        if settings.tp_size * settings.dp_size > 1 and not settings.tp_sockets.rendezvous:
            # This stays open, so that a thread which waits at its path finds no other file there.
            rendezvous = os.memfd_create("twinpool-rendezvous")
            self.own_settings, *others = _divide(settings, path_for_peers(rendezvous))
            for other in others:
                self._start(other)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def check(self) -> None:
        if not self._reasons.empty():
            raise RankError(f"A process of its group ended. {self._reasons.get()}")

    def wait_for(self, stage: Future[T]) -> T:
        """Returns the result of a stage of start-up, or raises as soon as another process fails."""
        while wait([stage], POLL_SECONDS).not_done:
            if not self._reasons.empty():
                raise StartupError(self._reasons.get())
        return stage.result()

    def _start(self, settings: RankSettings) -> None:
        process = self._undo.enter_context(start_process(settings, self._secret))
        self._undo.callback(process.kill)
        for fd in _sockets(settings.tp_sockets):
            os.close(fd)
        threading.Thread(target=lambda: self._reasons.put(why_ended(process)), daemon=True).start()


def _divide(settings: RankSettings, rendezvous: str) -> list[RankSettings]:
    """Returns each process's settings, with its share of the cores and its ends of new sockets."""
    ranks, shards = range(settings.dp_size), range(settings.tp_size)
    all_sockets = {
        (dp, tp): TpSockets(tp_rank=tp, rendezvous=rendezvous) for dp in ranks for tp in shards
    }
    for first, second in combinations(ranks, 2):
        all_sockets[first, 0].ranks[second], all_sockets[second, 0].ranks[first] = _socket_pair()
    for dp in ranks:
        for tp in shards[1:]:
            leader, follower = zip(*(_socket_pair() for _ in range(1 + LANES)), strict=True)
            all_sockets[dp, 0].shards.append(list(leader))
            all_sockets[dp, tp].shards.append(list(follower))

    divided = []
    for (dp, tp), tp_sockets in all_sockets.items():
        shard = Shard(tp, settings.tp_size, dp, settings.dp_size)
        cores = shard.of_group(len(settings.cores))
        own = replace(
            settings,
            dp_rank=settings.dp_rank + dp,
            cores=settings.cores[cores.start : cores.stop],
            threads=len(shard.of_group(settings.threads or len(settings.cores))),
            tp_sockets=tp_sockets,
        )
        divided.append(own)
    return divided


def _socket_pair() -> tuple[int, int]:
    first, second = socket.socketpair()
    return first.detach(), second.detach()


def _sockets(tp_sockets: TpSockets) -> list[int]:
    return [*tp_sockets.ranks.values(), *(fd for fds in tp_sockets.shards for fd in fds)]
