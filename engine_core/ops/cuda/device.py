"""Every call into CUDA itself. The rest of this package is torch and Triton on `Gpu.device`."""

import ctypes
import functools
import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from engine_core.ops.transfers import upload
from wire_protocol.errors import StartupError

log = logging.getLogger(__name__)

LEAST_CAPABILITY = (8, 0)  # Earlier GPUs have no bf16.
FP8_CAPABILITY = (8, 9)
OUTSIDE_TORCH_BYTES = 3 << 29  # This is for the context, kernels' code and NCCL's buffers.
HEADROOM = 0.04  # This fraction of the memory is left for graphs, logprobs and fragmentation.
_LAZY_PEER_ACCESS = 1


class Gpu:
    """One GPU, which becomes the current device of the thread that makes this object."""

    dtype = torch.bfloat16

    def __init__(self, index: int) -> None:
        if index >= torch.cuda.device_count():
            raise StartupError(
                f"This rank needs GPU {index}, but torch {torch.__version__} sees "
                f"{torch.cuda.device_count()}. Install a CUDA build of torch, or use --device cpu."
            )
        self.device = torch.device("cuda", index)
        try:
            torch.cuda.set_device(self.device)
        except RuntimeError as error:  # counting GPUs works even with a driver that is too old
            cause = str(error).partition("\n")[0]
            raise StartupError(
                f"torch {torch.__version__} cannot use GPU {index}. Install the build of torch "
                f"that suits the driver, or use --device cpu. The cause: {cause}"
            ) from error
        card = torch.cuda.get_device_properties(self.device)
        if (card.major, card.minor) < LEAST_CAPABILITY:
            raise StartupError(
                f"The {card.name} has no bf16. Use Ampere or later, or --device cpu."
            )
        self.has_fp8 = (card.major, card.minor) >= FP8_CAPABILITY
        self.capability: int = 10 * card.major + card.minor
        self.uuid = f"GPU-{card.uuid}"
        self.processors: int = card.multi_processor_count
        self._graph_memory = torch.cuda.graph_pool_handle()
        # There is only one, since torch's allocator starts each stream with no memory of its own.
        self._copies = torch.cuda.Stream(self.device, priority=-1)

    def adopt_thread(self) -> None:
        """Gives the calling thread the CUDA context that the driver and UCX both expect."""
        torch.cuda.set_device(self.device)
        self._copies.query()

    def upload(self, values: np.ndarray) -> Tensor:
        return upload(values, self.device)

    def pinned_bytes(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def wait(self) -> None:
        torch.cuda.current_stream(self.device).synchronize()

    def mark(self) -> Callable[[], None]:
        """Returns a function that waits for what is on the current stream now, and no later."""
        event = torch.cuda.Event()
        event.record(torch.cuda.current_stream(self.device))
        return event.synchronize

    @contextmanager
    def beside_compute(self) -> Iterator[None]:
        """What any thread launches in here is on the copy stream, and ends before the way out."""
        self.adopt_thread()
        with torch.cuda.stream(self._copies):
            try:
                yield
            finally:
                self._copies.synchronize()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns what replays `work`. Graphs share their scratch memory, so never overlap two."""
        work()  # kernels are compiled and libraries set up outside the graph
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # collecting an old graph or kernel would spoil the capture
        try:
            # NCCL's watchdog thread polls events meanwhile, which the default mode forbids.
            with torch.cuda.graph(graph, self._graph_memory, capture_error_mode="thread_local"):
                work()
        finally:
            gc.enable()
        return graph.replay

    def spare_bytes(self, share: float) -> int:
        """Returns what is left of `share` of the card, once the largest step so far has room."""
        torch.cuda.synchronize(self.device)
        peak = torch.cuda.max_memory_allocated(self.device)
        step = peak - torch.cuda.memory_allocated(self.device)
        # An earlier engine's graphs must go before ours are made: they free cuBLAS's workspace.
        gc.collect()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        ours = torch.cuda.memory_reserved(self.device) + OUTSIDE_TORCH_BYTES
        if (taken := share * total - ours - free) > HEADROOM * total:
            log.warning(
                "other processes hold %.1f GiB of this rank's share of its GPU, so its KV pool is "
                "smaller. A frozen peer may still map the pool of a rank that has ended",
                taken / 2**30,
            )
        return int(min(free, share * total - ours) - step - HEADROOM * share * total)

    def export(self, tensor: Tensor) -> tuple[bytes, int]:
        """Returns a handle to the allocation that holds `tensor`, and the tensor's offset in it."""
        address = ctypes.c_uint64(tensor.data_ptr())
        base, size, handle = ctypes.c_uint64(), ctypes.c_size_t(), _IpcHandle()
        with self.beside_compute():
            _driver("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), address)
            _driver("cuIpcGetMemHandle", ctypes.byref(handle), base)
        return bytes(handle), address.value - base.value

    def map(self, handle: bytes) -> int:
        """Maps another process's allocation, even on an unseen GPU, and returns its address."""
        base = ctypes.c_uint64()
        with self.beside_compute():
            theirs = _IpcHandle.from_buffer_copy(handle)
            _driver("cuIpcOpenMemHandle_v2", ctypes.byref(base), theirs, _LAZY_PEER_ACCESS)
        return base.value

    def unmap(self, base: int) -> None:
        with self.beside_compute():
            _driver("cuIpcCloseMemHandle", ctypes.c_uint64(base))


class _IpcHandle(ctypes.Structure):
    _fields_ = [("reserved", ctypes.c_ubyte * 64)]


@functools.cache
def _library() -> ctypes.CDLL:
    # torch's own sharing is private, serves one peer for each export, and is made to be pickled.
    return ctypes.CDLL("libcuda.so.1")


def _driver(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        name = ctypes.c_char_p()
        _library().cuGetErrorName(status, ctypes.byref(name))
        raise OSError(f"{function} gave {name.value.decode() if name.value else status}")
