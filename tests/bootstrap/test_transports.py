import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import torch
from msgspec.structs import replace

from bootstrap.transports import rdma, tcp
from engine_core.distributed.sharding import Shard
from engine_core.kv_cache.kv_pool import HostKvPool
from tests.support.pools import PAGES, Side, bits_in, page_of, share_of
from tests.support.server import wait_until
from wire_protocol.errors import StartupError
from wire_protocol.request import Peer


@pytest.fixture
def make_side():
    made = []

    def make(*args, **kwargs):
        made.append(Side(str(len(made)), *args, **kwargs))
        return made[-1]

    yield make
    for side in made:
        side.close()


def assert_only_the_named_pages_move(source, source_name, reader, used):
    origins = {page: (reader.peer.incarnation, page) for page in range(PAGES)}
    origins |= {ours: (source_name, theirs) for theirs, ours in [(8, 0), (1, 11), (3, 5)]}
    assert reader.copy(source, [8, 1, 3], [0, 11, 5]) == {used}
    for index, pool in enumerate(reader.pools):
        for page, origin in origins.items():
            expected = share_of(*origin, Shard(index, len(reader.pools)))
            assert torch.equal(bits_in(pool, page).cpu(), expected)
    assert reader.copy(source, [PAGES + 99], [0]) == {None}


@pytest.mark.parametrize(("theirs", "ours"), [(1, 1), (2, 1), (1, 2), (2, 3), (12, 2), (3, 12)])
@pytest.mark.parametrize(("choice", "used"), [("auto", "shm"), ("tcp", "tcp")])
def test_each_head_moves_between_any_two_splits(make_side, choice, used, theirs, ours):
    source, reader = make_side(choice, theirs), make_side(choice, ours)
    assert_only_the_named_pages_move(source.peer, "0", reader, used)


@pytest.mark.parametrize("share_bytes", [1, tcp.SHARE_BYTES])
@pytest.mark.parametrize("buffer_bytes", [1, 150_000, 4 << 20])
def test_a_gpu_pool_moves_through_pinned_buffers(
    gpu, make_side, monkeypatch, buffer_bytes, share_bytes
):
    monkeypatch.setattr("engine_core.ops.cuda.staging.BUFFER_BYTES", buffer_bytes)
    monkeypatch.setattr(tcp, "SHARE_BYTES", share_bytes)
    source, reader = make_side("tcp", 1, gpu), make_side("tcp", 2, gpu)
    assert_only_the_named_pages_move(source.peer, "0", reader, "tcp")


def test_a_read_that_fails_on_one_connection_waits_for_the_others(
    emulated_gpu, make_side, monkeypatch
):
    monkeypatch.setattr(tcp, "SHARE_BYTES", 1)
    source, side = (make_side("tcp", 1, emulated_gpu(0)) for _ in range(2))
    side.links[0].probe(source.peer)
    (route,), (pool,) = side.links[0]._routes["0"], side.pools
    write, together = pool.write, threading.Barrier(tcp.GPU_CONNECTIONS, timeout=30)

    def fail_on_the_first(offsets, size, fill):
        together.wait()
        if offsets == [0]:
            raise TimeoutError
        write(offsets, size, fill)

    monkeypatch.setattr(pool, "write", fail_on_the_first)
    offsets = [page * pool.page_bytes for page in range(tcp.GPU_CONNECTIONS)]
    with pytest.raises(TimeoutError):
        route.reader.read(offsets, offsets, pool.page_bytes)
    for page in range(1, tcp.GPU_CONNECTIONS):
        assert torch.equal(bits_in(pool, page), page_of("0", page))
    with pytest.raises(OSError):
        route.reader.read([0], [pool.page_bytes], pool.page_bytes)


def test_a_cpu_pool_keeps_one_connection(make_side):
    source, (links,) = make_side("tcp"), make_side("tcp").links
    links.probe(source.peer)
    assert len(links._routes["0"][0].reader._links) == 1


@pytest.mark.parametrize("processors", [1, 16, 132])
@pytest.mark.parametrize("theirs", [1, 2])
def test_cuda_ipc_copies_with_a_kernel(emulated_gpu, make_side, monkeypatch, theirs, processors):
    monkeypatch.setattr(emulated_gpu, "processors", processors)
    source, reader = (make_side("cuda-ipc", shards, emulated_gpu(0)) for shards in (theirs, 1))
    assert_only_the_named_pages_move(source.peer, "0", reader, "cuda-ipc")


def test_a_fall_to_a_slower_transport_is_announced(emulated_gpu, make_side, monkeypatch, caplog):
    def refuse(self, handle):
        raise OSError("no peer access")

    monkeypatch.setattr(emulated_gpu, "map", refuse)
    source, reader = make_side("tcp", 1, emulated_gpu(1)), make_side("auto", 1, emulated_gpu(0))
    (ipc,) = make_side("cuda-ipc", 1, emulated_gpu(1)).peer.endpoints[0]
    link = reader.links[0].probe(
        replace(source.peer, endpoints=((ipc, *source.peer.endpoints[0]),))
    )
    assert link.transport == "tcp" and link.bandwidth > 0
    assert "by tcp at" in caplog.text
    assert "GPU-emulated-0 cannot map GPU-emulated-1: no peer access" in caplog.text


@pytest.mark.parametrize(
    ("transport", "device"),
    [("nixl", "cpu"), pytest.param("cuda-ipc", "cuda", marks=pytest.mark.gpu)],
)
def test_pages_move_between_two_processes(make_side, transport, device):
    gpu = None
    if device == "cuda":
        from engine_core.ops.cuda.device import Gpu

        gpu = Gpu(0)
    command = [sys.executable, "-m", "tests.support.pools", transport, device]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as child:
        reader = make_side(transport, 1, gpu)
        line = next(line for line in child.stdout if line.startswith(b'["child"'))
        source = msgspec.json.decode(line, type=Peer)
        assert_only_the_named_pages_move(source, "child", reader, transport)
        assert reader.copy(source, [1], [1]) == {transport}
        child.kill()
        child.wait()
        if transport == "nixl":
            assert reader.copy(source, [1], [1]) == {None}


def test_every_thread_that_calls_nixl_is_given_the_pools_device(make_side, monkeypatch):
    threads = set()
    monkeypatch.setattr(
        HostKvPool, "adopt_thread", lambda _: threads.add(threading.current_thread().name)
    )
    make_side("nixl")
    wait_until(lambda: threads == {threading.current_thread().name, "nixl"})


def test_nixl_listens_only_where_the_rank_does(monkeypatch, tmp_path):
    addresses = {"eth0": "192.0.2.1", "eth1": "198.51.100.1"}
    found = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    monkeypatch.setattr(rdma.psutil, "net_if_addrs", lambda: found)
    monkeypatch.setattr(rdma, "RDMA_DEVICES", tmp_path)
    (tmp_path / "mlx5_0/ports/1").mkdir(parents=True)
    assert rdma.network_devices("198.51.100.1") == ["eth1", "mlx5_0:1"]
    assert rdma.network_devices("127.0.0.1") == ["lo"]


def test_a_transport_for_another_device_is_refused(make_side):
    with pytest.raises(StartupError, match="--transport cuda-ipc cannot"):
        make_side("cuda-ipc")


def test_shared_memory_is_not_trusted_when_the_path_names_another_pool(make_side):
    source, reader = make_side(), make_side()
    assert reader.links[0].probe(source.peer).transport == "shm"
    elsewhere = replace(
        source.peer, endpoints=((reader.peer.endpoints[0][0], source.peer.endpoints[0][1]),)
    )
    assert reader.links[0].probe(elsewhere).transport == "tcp"


def test_a_peer_needs_the_same_model_and_the_same_secret(make_side):
    source = make_side("tcp")
    assert "differs" in make_side(fingerprint="other").links[0].probe(source.peer).problem
    assert "secret" in make_side(secret=b"wrong").links[0].probe(source.peer).problem


@pytest.mark.parametrize(("flips", "outcome"), [(1, "tcp"), (99, None)])
def test_a_flipped_bit_is_retried_and_never_accepted(make_side, monkeypatch, flips, outcome):
    source, reader = make_side("tcp"), make_side("tcp")
    assert reader.links[0].probe(source.peer).transport == "tcp"
    (pool,), receive, left = reader.pools, tcp._receive_into, iter(range(flips))

    def noisy(link, target):
        receive(link, target)
        if target.obj is pool.memory.obj and next(left, None) is not None:
            target[77] ^= 1

    monkeypatch.setattr(tcp, "_receive_into", noisy)
    assert reader.copy(source.peer, [4], [2]) == {outcome}
    assert torch.equal(bits_in(pool, 2), page_of("0", 4)) == bool(outcome)


def test_a_copy_that_fails_late_leaves_a_renewed_link_open(make_side, monkeypatch):
    source, (links,) = make_side("tcp"), make_side("tcp").links
    links.probe(source.peer)
    (old,), renewed = links._routes["0"], []

    def fail_after_another_thread_has_reconnected(*_):
        links.probe(source.peer)
        renewed.append(links._routes["0"])
        raise ConnectionResetError

    monkeypatch.setattr(old.reader, "read", fail_after_another_thread_has_reconnected)
    assert links.copy(source.peer, [4], [2], [0]).transport == "tcp"
    assert links._routes["0"] is renewed[0]


def test_the_listener_outlives_a_failed_accept(make_side, monkeypatch):
    accept, errors = socket.socket.accept, [OSError("too many open files")]

    def flaky(listener):
        if errors:
            raise errors.pop()
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", flaky)
    source = make_side("tcp")
    wait_until(lambda: not errors)
    assert make_side("tcp").links[0].probe(source.peer).transport == "tcp"
