"""`twinpool status`: the overview of a router, as a table."""

from statistics import median

import msgspec
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from orchestrator.cli.clients.connection import RouterClient, plain

_STATE_STYLES = {"ready": "green", "dead": "red"}


class Pages(msgspec.Struct):
    total: int
    free: int
    cached: int
    held: int


class RankStatus(msgspec.Struct):
    id: str
    dp_rank: int
    role: str
    state: str
    host: str | None = None
    running: int | None = None
    waiting: int | None = None
    pages: Pages | None = None


class RequestTimes(msgspec.Struct):
    ttft: float | None
    mean_gap: float | None


class Overview(msgspec.Struct):
    workers: list[RankStatus]
    open: int
    waiting: int
    requests: list[RequestTimes]
    stopping: bool = False


def show_status(router: RouterClient, as_json: bool) -> bool:
    """Returns whether the router takes requests, and has a rank that is ready for them."""
    overview = router.call("/overview", Overview)
    if overview.stopping:  # A rank that is up will get no more work.
        for rank in overview.workers:
            rank.state = "stopping" if rank.state == "ready" else rank.state
    ready = sum(rank.state == "ready" for rank in overview.workers)
    ttft = _median([request.ttft for request in overview.requests])
    gap = _median([request.mean_gap for request in overview.requests])
    if as_json:
        summary = {"open": overview.open, "waiting": overview.waiting, "ttft": ttft, "gap": gap}
        encoded = msgspec.json.encode(
            summary | {"stopping": overview.stopping, "workers": overview.workers}
        )
        print(plain(msgspec.json.format(encoded).decode()))
        return bool(ready)
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # so that a script finds each rank whole, on one line
    state = f"{ready} of {len(overview.workers)} ranks are ready"
    if overview.stopping:
        state = "stopping, and refusing new requests"
    console.print(f"{router.url}: {state}", style="bold")
    if overview.workers:
        console.print("", _table(overview.workers), "")
    console.print(f"Requests: {overview.open} open, {overview.waiting} waiting in the router")
    if ttft is not None:
        gaps = "" if gap is None else f", {gap * 1000:,.1f} ms between tokens"
        console.print(f"Recent medians: {ttft * 1000:,.0f} ms to the first token{gaps}")
    return bool(ready)


def _median(values: list[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _table(ranks: list[RankStatus]) -> Table:
    names = [Column(name, overflow="fold") for name in ("Worker", "Rank", "Role", "State", "Host")]
    loads = [Column(name, justify="right") for name in ("Running", "Waiting", "KV held", "Cached")]
    table = Table(*names, *loads, box=None, pad_edge=False)
    for rank in sorted(ranks, key=lambda rank: rank.role != "prefill"):
        pages = rank.pages if rank.pages and rank.pages.total else None
        use = [f"{n / pages.total:.0%}" for n in (pages.held, pages.cached)] if pages else []
        table.add_row(
            *map(_cell, (rank.id, rank.dp_rank, rank.role)),
            _cell(rank.state, _STATE_STYLES.get(rank.state, "yellow")),
            *map(_cell, (rank.host, rank.running, rank.waiting, *use)),
        )
    return table


def _cell(value: object, style: str = "") -> Text:
    return Text("-" if value is None else plain(str(value)), style)
