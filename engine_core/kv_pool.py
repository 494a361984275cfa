"""The memory that holds a rank's KV pages, which peers on the same host can map."""

import mmap
import os
import weakref

import torch

from engine_core.batch import PAGE_TOKENS
from engine_core.model_config import ModelConfig


class KvPool:
    """Page p is bytes `p * page_bytes` to `(p + 1) * page_bytes` of `memory`.

    A page is [KV head][layer][keys, values] in fp16, with keys as [head_dim][token] and values as
    [token][head_dim]. Pages are never cleared. One more page, whose index is `pages`, is for
    probing transports, and the runner never touches it.
    """

    def __init__(self, config: ModelConfig, pages: int) -> None:
        self.pages = pages
        self.page_bytes = PAGE_TOKENS * config.kv_bytes_per_token
        self.layout = (
            f"float16 head={config.kv_heads} layer={config.layers} "
            f"keys[dim={config.head_dim},token={PAGE_TOKENS}] values[token,dim]"
        )
        size = (pages + 1) * self.page_bytes
        self.fd: int | None = None
        if hasattr(os, "memfd_create"):
            self.fd = os.memfd_create("twinpool-kv")
            weakref.finalize(self, os.close, self.fd)
            os.ftruncate(self.fd, size)
        self.memory = memoryview(mmap.mmap(-1 if self.fd is None else self.fd, size))
        shape = (pages + 1, config.kv_heads, config.layers, 2, PAGE_TOKENS * config.head_dim)
        self.tensor = torch.frombuffer(self.memory, dtype=torch.float16).view(shape)

    def copy_page(self, source: int, target: int) -> None:
        self.tensor[target] = self.tensor[source]
