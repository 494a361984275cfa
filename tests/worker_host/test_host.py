import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import SECRET
from tests.support.tiny_models import make_tiny_model
from wire_protocol.errors import StartupError
from wire_protocol.ranks import RankSettings, Role
from wire_protocol.request import Address
from worker_host import host


def test_a_rank_that_its_router_never_answers_fails_its_start(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "ANSWER_SECONDS", 0.1)
    model = str(make_tiny_model("llama", tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as mute, ThreadPoolExecutor(1) as thread:
        router = Address(*mute.getsockname())
        settings = RankSettings(
            model=model, group="g", role=Role.DECODE, router=router, kv_cache_tokens=64
        )
        with pytest.raises(StartupError, match=f"The router at {router} has not answered"):
            thread.submit(host.run_rank, settings, SECRET, threading.Event()).result()
