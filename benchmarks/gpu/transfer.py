"""The stages that cross a process's edge: KV by CUDA IPC and TCP, and NCCL's collectives.

As a module, it is the process that offers its pool, until its input ends.
"""

import json
import os
import random
import secrets
import select
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor
from torch.distributed import FileStore  # type: ignore[attr-defined]

from benchmarks.gpu.models import LLAMA_8B, write_config
from benchmarks.gpu.report import Report
from bootstrap.peer_files import path_for_peers
from bootstrap.transports import tcp
from bootstrap.transports.choices import open_transports
from bootstrap.transports.contract import Reader, Transport
from engine_core.batch import PAGE_TOKENS
from engine_core.config.model import ModelConfig
from engine_core.distributed.process_groups import ProcessGroups
from engine_core.distributed.sharding import Shard
from engine_core.ops.cuda import device
from engine_core.ops.cuda import pool as gpu_pool
from wire_protocol.errors import StartupError

PROMPT_TOKENS, TOY_TOKENS = 4096, 64
LEAST_RATES = {"cuda-ipc": 800, "tcp": 5}  # GB/s. An 8B model's prefill makes 5
OTHER_PULL_SHARES = (1 / 8, 1 / 2, 8)  # The last of these fills the card.
OTHER_CONNECTIONS = (1, 8)
SOURCE_START_SECONDS = 18
UNTOUCHED = -1


def ipc(report: Report) -> None:
    secret = secrets.token_bytes(32)
    with _kv_source(secret, report.emulated) as find_endpoints:
        prompt = _Prompt(report.emulated)
        endpoints = find_endpoints()

        @contextmanager
        def connected(way: str) -> Iterator[Reader]:
            with (
                closing(_open(prompt.pool, secret, way)) as transport,
                closing(transport.connect(endpoints[way])) as reader,
            ):
                yield reader

        for way, least in LEAST_RATES.items():
            figure = f"KV of {prompt.tokens:,} tokens by {way}"
            with report.attempt(figure), connected(way) as reader:
                wrong = prompt.wrong_pages(reader)
                report.verdict(f"{figure}, bytes", f"{wrong} wrong pages", "none", not wrong)
                rate = prompt.rate(reader)
                measured = f"{prompt.bytes / rate / 1e6:.2f} ms, {rate:,.1f} GB/s"
                report.row(figure, measured, f"{least} GB/s", rate >= least)
        with report.attempt("Decode beside a pull"), connected("cuda-ipc") as reader:
            _time_beside_decode(report, prompt, reader)
        for count in OTHER_CONNECTIONS:
            figure = f"GB/s by tcp, connections={count}"
            with report.attempt(figure), patch.object(tcp, "GPU_CONNECTIONS", count):  # noqa: SIM117
                with connected("tcp") as reader:
                    report.detail(figure, prompt.rate(reader))


def nccl(report: Report) -> None:
    """With one rank nothing is exchanged, so this checks the set-up, the streams and capture."""
    gpu, process_groups = device.Gpu(0), ProcessGroups(Shard())
    # A lone process joins no group by itself. As in a rank, the file is never closed.
    process_groups._store = FileStore(path_for_peers(os.memfd_create("twinpool-rendezvous")))
    process_groups._shards = group = process_groups._join("rank0", 0, 1, on_gpu=not report.emulated)
    _check_collectives(report, gpu, process_groups)
    with report.attempt("NCCL's shutdown"):
        group.shutdown()  # it would wait for any graph that is still alive


def _check_collectives(report: Report, gpu: device.Gpu, process_groups: ProcessGroups) -> None:
    given, result = torch.zeros(2, 256, 4096, dtype=gpu.dtype, device=gpu.device)

    def step() -> None:
        hidden = given + 1
        process_groups.copy_from_leader(hidden)
        hidden *= 2
        process_groups.tp_all_reduce(hidden)
        result.copy_(hidden)

    def is_right(run: Callable[[], None]) -> bool:
        given.random_(100)
        run()
        return torch.equal(result, 2 * (given + 1))

    for how, prepare in {"eagerly": lambda work: work, "in a graph": gpu.capture}.items():
        figure = f"One-rank NCCL broadcast and all-reduce, {how}"
        with report.attempt(figure):
            run = prepare(step)
            right = sum(is_right(run) for _ in range(3))
            report.verdict(figure, f"{right} of 3 runs right", "all", right == 3)


class _Prompt:
    """A pool of two prompts' size, and one prompt's scattered pages at each end."""

    def __init__(self, toy: bool) -> None:
        self.pool = _pool(toy)
        self._repeats = 1 if toy else 7
        count, size = self.pool.pages // 2, self.pool.page_bytes
        self.tokens, self.bytes = count * PAGE_TOKENS, count * size
        self._pages = [random.Random(end).sample(range(self.pool.pages), count) for end in (0, 1)]
        self._sources, self._targets = ([page * size for page in end] for end in self._pages)

    def pull(self, reader: Reader) -> None:
        reader.read(self._sources, self._targets, self.pool.page_bytes)

    def wrong_pages(self, reader: Reader) -> int:
        """Counts the wrong pages, including those that should have been left alone."""
        words, (sources, targets) = _words(self.pool), self._pages
        expected = words.fill_(UNTOUCHED).clone()
        expected[targets] = _numbered(words)[sources]
        self.pool.gpu.wait()
        self.pull(reader)
        return int((words != expected).any(1).sum())

    def rate(self, reader: Reader) -> float:
        """Returns the speed of a pull in GB/s, with the host's part of the time."""
        return self.bytes / self.median_ms(lambda: self.pull(reader)) / 1e6

    def median_ms(self, work: Callable[[], object]) -> float:
        times = []
        for _ in range(1 + self._repeats):
            started = time.perf_counter()
            work()
            self.pool.gpu.wait()
            times.append(time.perf_counter() - started)
        return 1e3 * statistics.median(times[1:])


def _time_beside_decode(report: Report, prompt: _Prompt, reader: Reader) -> None:
    """The step is a graph of thin products, which read as many bytes as an 8B model's weights."""
    gpu = prompt.pool.gpu
    rounds, width, depth = (1, 64, 64) if report.emulated else (16, 14336, 4096)
    weights = torch.randn(8, width, depth, dtype=gpu.dtype, device=gpu.device)
    rows, out = weights[0, :16].clone(), weights.new_empty(16, width)

    def products() -> None:
        for weight in [*weights] * rounds:
            torch.mm(rows, weight.T, out=out)

    step = gpu.capture(products)

    def both() -> None:
        step()  # it only launches, and the pull waits for no stream but its own
        prompt.pull(reader)

    def measure() -> dict[str, float]:
        return {
            "wrong pages": prompt.wrong_pages(reader),
            "GB/s alone": prompt.rate(reader),
            "step ms": prompt.median_ms(step),
            "step and pull ms": prompt.median_ms(both),
        }

    found = measure()
    measured = f"{found['step and pull ms']:.2f} ms, against {found['step ms']:.2f} alone"
    report.row("A decode step's products beside that pull by cuda-ipc", measured)
    report.detail(f"pull, share={gpu_pool.PULL_SHARE}", found)
    for share in OTHER_PULL_SHARES:
        with patch.object(gpu_pool, "PULL_SHARE", share):
            report.detail(f"pull, share={share}", measure())
    one_page = prompt.median_ms(lambda: reader.read([0], [0], prompt.pool.page_bytes))
    report.detail("ms to pull one page", one_page)


def _pool(toy: bool) -> gpu_pool.GpuKvPool:
    with tempfile.TemporaryDirectory() as folder:
        config = ModelConfig.load(write_config(LLAMA_8B, Path(folder), toy))
    tokens = TOY_TOKENS if toy else PROMPT_TOKENS
    return gpu_pool.GpuKvPool(config.cache_specs, 2 * tokens // PAGE_TOKENS, device.Gpu(0))


def _words(pool: gpu_pool.GpuKvPool) -> Tensor:
    return pool.tensor.flatten(1).view(torch.int32)


def _numbered(words: Tensor) -> Tensor:
    """Returns the source pool's content. No two words are equal, so a misplaced one shows."""
    return torch.arange(words.numel(), dtype=words.dtype, device=words.device).view_as(words)


def _open(pool: gpu_pool.GpuKvPool, secret: bytes, way: str) -> Transport:
    return open_transports(pool, "127.0.0.1", secret, way)[way]


@contextmanager
def _offer(secret: bytes, toy: bool) -> Iterator[dict[str, str]]:
    pool, endpoints = _pool(toy), {}
    _words(pool).copy_(_numbered(_words(pool)))
    pool.gpu.wait()
    with ExitStack() as stack:
        for way in LEAST_RATES:
            try:
                endpoints[way] = stack.enter_context(closing(_open(pool, secret, way))).endpoint
            except StartupError:
                traceback.print_exc()  # the other way can still be measured
        yield endpoints


@contextmanager
def _kv_source(secret: bytes, emulated: bool) -> Iterator[Callable[[], dict[str, str]]]:
    """Gives a function that waits for the source's endpoints, so both processes start at once."""
    if emulated:  # Its handles are addresses in this process.
        with _offer(secret, toy=True) as endpoints:
            yield lambda: endpoints
        return
    command, root = [sys.executable, "-m", __name__], Path(__file__).parents[2]
    deadline, pipe = time.monotonic() + SOURCE_START_SECONDS, subprocess.PIPE
    with subprocess.Popen(command, cwd=root, stdin=pipe, stdout=pipe, text=True) as process:

        def find_endpoints() -> dict[str, str]:
            assert process.stdout
            if not select.select([process.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
                raise TimeoutError(f"the source did not start in {SOURCE_START_SECONDS} s")
            if not (line := process.stdout.readline()):
                raise OSError("the source ended as it started")
            return dict(json.loads(line))

        try:
            print(secret.hex(), file=process.stdin, flush=True)
            yield find_endpoints
        finally:
            process.kill()


def _offer_until_input_ends() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Nothing that a library prints is then taken for the answer.
    with _offer(bytes.fromhex(input()), toy=False) as endpoints:
        print(json.dumps(endpoints), file=answers, flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    _offer_until_input_ends()
