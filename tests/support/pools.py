"""A rank's pools and links with no model. As a module, it lends them until its input ends."""

import sys
import zlib

import msgspec
import torch

from bootstrap.transports.choices import open_transports
from bootstrap.transports.links import Links
from engine_core.batch import PAGE_TOKENS
from engine_core.config.cache_spec import CacheSpec, group_layers
from engine_core.distributed.sharding import Shard
from engine_core.kv_cache.kv_pool import HostKvPool
from wire_protocol.request import Address, Peer

PAGES = 12
# Pages alternate between two cache groups. The second has fewer heads, and pads its pages.
SPECS = [CacheSpec(12, 32)] * 5 + [CacheSpec(12, 32, source=0)] + [CacheSpec(6, 48, 32)] * 6
GROUPS = group_layers(SPECS)


def page_of(name, page):
    """The bits that the rank `name` starts with."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {page}".encode()))
    spec, layers = GROUPS[page % 2]
    shape = (spec.kv_heads, len(layers), 2, PAGE_TOKENS * spec.head_dim)
    return torch.randint(-(2**15), 2**15, shape, generator=generator, dtype=torch.int16)


def bits_in(pool, page):
    return pool.group_pages(page % 2)[page].view(torch.int16)


def share_of(name, page, shard):
    return page_of(name, page)[list(shard.of_rank(GROUPS[page % 2].spec.kv_heads))]


class Side:
    def __init__(self, name, choice="auto", shards=1, gpu=None, secret=b"s", fingerprint="model"):
        self.pools, self.links = [], []
        for index in range(shards):
            shard = Shard(index, shards)
            pool = _pool(shards, gpu)
            for page in range(PAGES):
                bits_in(pool, page).copy_(share_of(name, page, shard))
            if gpu:
                gpu.wait()
            transports = open_transports(pool, "127.0.0.1", secret, choice)
            self.pools.append(pool)
            self.links.append(Links(pool, shard, fingerprint, name.encode(), transports))
        endpoints = tuple(links.endpoints for links in self.links)
        self.peer = Peer(
            name, Address("127.0.0.1", 0), fingerprint, endpoints, PAGES, name.encode()
        )

    def copy(self, peer, sources, targets):
        groups = [page % 2 for page in targets]
        return {links.copy(peer, sources, targets, groups).transport for links in self.links}

    def close(self):
        for links in self.links:
            links.close()


def _pool(shards, gpu):
    if not gpu:
        return HostKvPool(SPECS, PAGES, shards)
    from engine_core.ops.cuda.pool import GpuKvPool

    return GpuKvPool(SPECS, PAGES, gpu, shards)


if __name__ == "__main__":
    transport, device = sys.argv[1:]
    gpu = None
    if device == "cuda":
        from engine_core.ops.cuda.device import Gpu

        gpu = Gpu(0)
    side = Side("child", transport, 2, gpu)
    print(msgspec.json.encode(side.peer).decode(), flush=True)
    sys.stdin.read()
