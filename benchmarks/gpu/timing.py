"""How the stages time work on the card, and the card's own limits. Emulated times mean nothing."""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch


class Limits(NamedTuple):
    bandwidth: float  # This is bytes a second in a large copy, counting those read and written.
    rate: float  # This is operations a second in a large matrix product.


def graph_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """Returns the median time of a graph of `work`, which leaves out the time to launch it."""
    started = time.perf_counter()
    work()
    if not torch.cuda.is_available():
        return time.perf_counter() - started
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for event in events:
        graph.replay()
        event.record()
    events[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1e3


def card_limits(device: torch.device) -> Limits:
    size, side = (2 << 30, 8192) if device.type == "cuda" else (1 << 20, 64)
    source = torch.randint(256, [size], dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    a, b = torch.randn(2, side, side, dtype=torch.bfloat16, device=device)
    words = source.view(torch.int32), target.view(torch.int32)
    # The driver's copy and a plain kernel differ by a few percent, and the faster is the limit.
    copies = partial(target.copy_, source), partial(torch.neg, words[0], out=words[1])
    copying = min(map(graph_seconds, copies))
    return Limits(2 * size / copying, 2 * side**3 / graph_seconds(lambda: torch.mm(a, b.T), 9))


def kernel_microseconds(work: Callable[[], object]) -> dict[str, tuple[int, float]]:
    """Each kernel's launches, and the time from the end of the kernel before to its own end.

    Kernels overlap, so their own durations would add up to more than the whole.
    """
    if not torch.cuda.is_available():
        return {}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    on_card = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    launches, times, last = Counter[str](), Counter[str](), None
    for event in sorted(on_card, key=lambda event: event.time_range.end):
        start, end, name = event.time_range.start, event.time_range.end, event.name[:60]
        launches[name] += 1
        times[name] += end - (start if last is None else last)
        last = end
    return {name: (launches[name], round(total, 1)) for name, total in times.most_common()}
