"""A rank's pools and links with no model. As a module, it lends them until its input ends."""

import sys
import zlib

import msgspec
import torch

from bootstrap.transports.choices import open_transports
from bootstrap.transports.links import Links
from engine_core.batch import PAGE_TOKENS
from engine_core.config.cache_spec import CacheSpec
from engine_core.distributed.sharding import Shard
from engine_core.kv_cache.kv_pool import HostKvPool
from wire_protocol.request import Address, Peer

PAGES, HEADS, LAYERS, DIM = 12, 6, 5, 64


def page_of(name, page):
    """The bits that the rank `name` starts with."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {page}".encode()))
    shape = (HEADS, LAYERS, 2, PAGE_TOKENS * DIM)
    return torch.randint(-(2**15), 2**15, shape, generator=generator, dtype=torch.int16)


class Side:
    def __init__(self, name, choice="auto", shards=1, gpu=None, secret=b"s", fingerprint="model"):
        self.pools, self.links = [], []
        content = torch.stack([page_of(name, page) for page in range(PAGES)])
        for index in range(shards):
            shard = Shard(index, shards)
            heads = list(shard.of_rank(HEADS))
            pool = _pool(len(heads), gpu)
            pool.tensor.view(torch.int16)[:PAGES] = content[:, heads]
            if gpu:
                gpu.wait()
            transports = open_transports(pool, "127.0.0.1", secret, choice)
            self.pools.append(pool)
            self.links.append(Links(pool, shard, HEADS, fingerprint, name.encode(), transports))
        endpoints = tuple(links.endpoints for links in self.links)
        self.peer = Peer(
            name, Address("127.0.0.1", 0), fingerprint, endpoints, PAGES, name.encode()
        )

    def copy(self, peer, sources, targets):
        return {links.copy(peer, sources, targets).transport for links in self.links}

    def close(self):
        for links in self.links:
            links.close()


def _pool(heads, gpu):
    specs = [CacheSpec(heads, DIM)] * LAYERS
    if not gpu:
        return HostKvPool(specs, PAGES)
    from engine_core.ops.cuda.pool import GpuKvPool

    return GpuKvPool(specs, PAGES, gpu)


if __name__ == "__main__":
    transport, device = sys.argv[1:]
    gpu = None
    if device == "cuda":
        from engine_core.ops.cuda.device import Gpu

        gpu = Gpu(0)
    side = Side("child", transport, 2, gpu)
    print(msgspec.json.encode(side.peer).decode(), flush=True)
    sys.stdin.read()
