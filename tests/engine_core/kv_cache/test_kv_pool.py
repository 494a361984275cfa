import contextlib
import io
import mmap
import os
import random

import pytest
import torch

from engine_core.config.model import ModelConfig
from engine_core.kv_cache.kv_pool import PROBE_PAGES, HostKvPool
from tests.support.tiny_models import make_tiny_model

needs_memfd = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="Linux only")


@pytest.fixture
def config(tmp_path):
    return ModelConfig.load(make_tiny_model("llama", tmp_path))


def page_bytes(pool, page):
    return bytes(pool.memory[page * pool.page_bytes : (page + 1) * pool.page_bytes])


@pytest.mark.parametrize("memfd", [True, False])
def test_a_page_is_one_range_with_its_heads_outermost(config, memfd, monkeypatch):
    if not memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    pool = HostKvPool(config.cache_specs, pages=3)
    assert len(pool.memory) == (3 + PROBE_PAGES) * pool.page_bytes
    pool.group_pages(0)[1, 1] = 1.0
    pool.copy_page(1, 2)
    half = pool.page_bytes // 2
    written, empty = bytes(half) + b"\x00\x3c" * (half // 2), bytes(pool.page_bytes)
    assert [page_bytes(pool, page) for page in range(4)] == [empty, written, written, empty]


@needs_memfd
def test_a_peer_can_map_the_pool(config):
    pool = HostKvPool(config.cache_specs, pages=2)
    peer = mmap.mmap(pool.fd, 0, prot=mmap.PROT_READ)
    pool.memory[-3:] = b"abc"
    assert peer[-3:] == b"abc"


@needs_memfd
def test_a_new_pool_holds_no_memory(config):
    pool = HostKvPool(config.cache_specs, pages=10_000)
    assert os.fstat(pool.fd).st_blocks == 0


class LateStream:
    """Makes each copy only when it is waited for, which is the latest that a GPU may."""

    def __init__(self, gpu, monkeypatch):
        self.queued, self.done = [], 0
        self._copy = torch.Tensor.copy_
        monkeypatch.setattr(torch.Tensor, "copy_", lambda *pair, **_: self.queued.append(pair))
        monkeypatch.setattr(gpu, "mark", self.mark)
        monkeypatch.setattr(gpu, "beside_compute", self.beside_compute)

    def mark(self):
        end = len(self.queued)

        def wait():
            while self.done < end:
                self._copy(*self.queued[self.done])
                self.done += 1

        return wait

    @contextlib.contextmanager
    def beside_compute(self):
        yield
        self.mark()()


@pytest.mark.parametrize("count", [0, 1, 2, 7])
def test_a_gpu_copies_one_buffer_while_the_host_has_the_other(
    config, emulated_gpu, monkeypatch, count
):
    from engine_core.ops.cuda import staging
    from engine_core.ops.cuda.pool import GpuKvPool

    pool = GpuKvPool(config.cache_specs, 8, emulated_gpu(0))
    size, pages = pool.page_bytes, [5, 0, 7, 2, 3, 6, 1][:count]
    monkeypatch.setattr(staging, "BUFFER_BYTES", 2 * size)
    stream, offsets = LateStream(pool.gpu, monkeypatch), [page * size for page in pages]
    data = random.Random(0).randbytes(count * size)
    source, came, overlapped = io.BytesIO(data), bytearray(), []

    def noting(visit):
        return lambda view: (overlapped.append(stream.done < len(stream.queued)), visit(view))

    pool.write(offsets, size, noting(source.readinto))
    assert pool.tensor[pages].numpy().tobytes() == data
    pool.read(offsets, size, noting(came.extend))
    assert came == data
    assert overlapped.count(False) == (2 if count else 0)  # the first in, and the last out
