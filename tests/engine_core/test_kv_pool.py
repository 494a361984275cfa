import mmap
import os

import pytest

from engine_core.kv_pool import HostKvPool
from engine_core.model_config import ModelConfig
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
    pool = HostKvPool(config, pages=3)
    assert len(pool.memory) == (3 + pool.extra_pages) * pool.page_bytes
    pool.tensor[1, 1] = 1.0
    pool.copy_page(1, 2)
    half = pool.page_bytes // 2
    written, empty = bytes(half) + b"\x00\x3c" * (half // 2), bytes(pool.page_bytes)
    assert [page_bytes(pool, page) for page in range(4)] == [empty, written, written, empty]


@needs_memfd
def test_a_peer_can_map_the_pool(config):
    pool = HostKvPool(config, pages=2)
    peer = mmap.mmap(pool.fd, 0, prot=mmap.PROT_READ)
    pool.memory[-3:] = b"abc"
    assert peer[-3:] == b"abc"


@needs_memfd
def test_a_new_pool_holds_no_memory(config):
    pool = HostKvPool(config, pages=10_000)
    assert os.fstat(pool.fd).st_blocks == 0
