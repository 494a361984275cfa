import asyncio
import signal
import subprocess
import sys
from types import SimpleNamespace

from orchestrator.launch import processes
from tests.support.cluster import until


def test_a_frozen_rank_is_replaced_and_its_successor_is_left_to_load(monkeypatch):
    started, asked = [], []

    def start_process(*_):
        command = [sys.executable, "-c", "input()"]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        return started[-1]

    def frozen():
        asked.append(len(started))
        return [SimpleNamespace(leader_pid=started[0].pid)]

    async def run():
        keeping = asyncio.create_task(rank.keep_alive(frozen))
        await until(lambda: asked.count(2) > 2, 30)
        keeping.cancel()

    monkeypatch.setattr(processes, "start_process", start_process)
    monkeypatch.setattr(processes, "RESTART_SECONDS", 0)
    rank = processes.RankProcess(SimpleNamespace(dp_rank=0), b"")
    try:
        started[0].send_signal(signal.SIGSTOP)
        asyncio.run(run())
        assert [process.poll() for process in started] == [-signal.SIGKILL, None]
    finally:
        rank.close()
