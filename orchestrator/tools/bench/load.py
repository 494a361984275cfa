"""Plays a workload against a server."""

import asyncio
import resource
import time
from dataclasses import dataclass, field

import aiohttp
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from orchestrator.tools.bench.client import Answer, Client, Failure, api_base, bearer
from orchestrator.tools.bench.report import GoodputTargets, Report, summarize
from orchestrator.tools.workloads import Item
from wire_protocol.errors import StartupError

WARM_UP = Item(0.0, 8, 2)


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    url: str
    model: str | None
    api_key: str | None = field(repr=False)
    chat: bool
    ignore_eos: bool
    timeout: float


async def run_load(
    endpoint: Endpoint, workload: list[Item], concurrency: int | None, targets: GoodputTargets
) -> Report:
    """With no `concurrency`, each request is sent as it arrives, however many are running."""
    base = api_base(endpoint.url)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=endpoint.timeout),
        headers=bearer(endpoint.api_key, "--api-key"),
    ) as session:
        client = Client(
            session=session, base=base, chat=endpoint.chat, ignore_eos=endpoint.ignore_eos
        )
        try:
            model = endpoint.model or await client.first_model()
            await client.ask(model, WARM_UP)
        except Failure as failure:
            raise StartupError(f"A first request to {base} failed: {failure}") from failure
        started = time.perf_counter()
        outcomes = await _play(client, model, workload, concurrency or len(workload))
        return summarize(model, outcomes, time.perf_counter() - started, targets)


async def _play(
    client: Client, model: str, workload: list[Item], concurrency: int
) -> list[Answer | Failure]:
    outcomes: list[Answer | Failure] = []
    slots = asyncio.Semaphore(concurrency)
    console = Console(stderr=True)
    progress = Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        "{task.fields[failed]} failed",
        console=console,
        transient=True,
        refresh_per_second=4,  # Drawing must not show up in the timings.
        disable=not console.is_terminal,
    )
    bar = progress.add_task("", total=len(workload), failed=0)

    async def send(item: Item) -> None:
        try:
            outcomes.append(await client.ask(model, item))
        except Failure as failure:
            outcomes.append(failure)
            progress.update(bar, failed=progress.tasks[0].fields["failed"] + 1)
        slots.release()
        progress.advance(bar)

    with progress:
        async with asyncio.TaskGroup() as requests:
            started = time.perf_counter()
            for item in workload:
                await asyncio.sleep(started + item.arrival - time.perf_counter())
                await slots.acquire()
                requests.create_task(send(item))
    return outcomes
