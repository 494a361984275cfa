"""The figures of `benchmarks.router`, as rows."""

from collections.abc import Iterator

from benchmarks import router
from benchmarks.table.rows import Row
from benchmarks.table.startup import LIMIT


def rows(_: object) -> Iterator[Row]:
    figures = router.measure()
    ours, smg = figures["twinpool"], figures["smg"]
    for dialect in router.DIALECTS:
        for unit in ("token", "request"):
            name = f"Router CPU for each {unit}, {router.STREAMS} streams: {dialect}"
            yield Row(name, "µs", ours[dialect][f"{unit}_us"], "smg", smg[dialect][f"{unit}_us"], 1)
    for unit in ("token", "request"):
        name = f"Router CPU for each {unit}, {router.STREAMS} streams: Daisi"
        yield Row(name, "µs", ours["daisi"][f"{unit}_us"], "our chat", ours["chat"][f"{unit}_us"])
    name = f"Router CPU for a chat of {router.POISSON_TOKENS} tokens, with Poisson arrivals"
    yield Row(name, "µs", ours["poisson"]["request_us"], "smg", smg["poisson"]["request_us"])
    name, ttft = "What the router adds to an unloaded TTFT", ours["added_ttft_ms"]
    yield Row(name, "ms", ttft, LIMIT, 2, target=1)
    yield Row(name, "ms", ttft, "smg", smg["added_ttft_ms"])
    many = ours["many_streams"]
    name = f"Dropped of {router.MANY_STREAMS:,} streams, with {many['open']:,} open at once"
    yield Row(name, "streams", many["dropped"], LIMIT, 0, target=1)
