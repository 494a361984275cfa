"""Prints the whole table of Twinpool's figures, each beside a peer's or the machine's limit.

A ratio above 1 means that Twinpool is ahead. Leave the machine alone while this runs.
"""

import argparse
import contextlib
import json
import pkgutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.table.bench import Bench, read_peers
from benchmarks.table.rows import GROWTH, Row, failure, heading
from tests.support.tiny_models import REAL_MODEL

# Each is imported when its turn comes, so a missing extra fails only the group that needs it.
GROUPS = {
    "machine": "table.limits:rows",
    "startup": "table.startup:rows",
    "prompts": "table.generation:prompts",
    "streams": "table.generation:streams",
    "speculation": "table.speculation:rows",
    "draft-model": "table.speculation:draft_model",
    "models": "table.generation:models",
    "dialects": "table.dialects:rows",
    "features": "table.features:rows",
    "tokenizing": "table.tokenizing:rows",
    "router": "table.router:rows",
    "transports": "transports:rows",
    "plan": "table.plan:rows",
}


def main(argv: list[str] | None = None) -> int:
    bench, options = _parse(argv)
    screen = sys.stderr if options.json else sys.stdout
    done: list[tuple[str, Row]] = []

    def records() -> str:
        return json.dumps([{"group": group} | row.record() for group, row in done], indent=1)

    with contextlib.redirect_stdout(None):  # the servers' logs
        for group in options.only:
            started = time.perf_counter()
            print(heading(group), file=screen, flush=True)
            for row in _rows(group, bench):
                print(row.line(), file=screen, flush=True)
                done.append((group, row))
                if options.out:
                    options.out.write_text(records())
            print(f"\nThis took {time.perf_counter() - started:.0f} s.", file=screen)
    rows = [row for _, row in done]
    growths = [row for row in rows if row.name.startswith(GROWTH)]
    targets = [row for row in rows if row.target and row not in growths]
    for title, chosen in {"targets": targets, "ten times the size": growths}.items():
        if chosen:
            print(heading(title), *map(Row.line, chosen), sep="\n", file=screen)
    if options.json:
        print(records())
    return any(row.failed for row in rows)


def _rows(group: str, bench: Bench) -> Iterator[Row]:
    try:
        yield from pkgutil.resolve_name(f"benchmarks.{GROUPS[group]}")(bench)
    except Exception as error:
        yield Row(f"The rest of {group}", "", failure(error))


def _parse(argv: list[str] | None) -> tuple[Bench, argparse.Namespace]:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    groups = f"of {', '.join(GROUPS)}"
    add("--only", nargs="+", choices=GROUPS, default=GROUPS, metavar="GROUP", help=groups)
    add("--peers", type=Path, metavar="FILE", help="commands, as in benchmarks/peers.example.toml")
    add("--model", default=REAL_MODEL, help="in place of %(default)s")
    add("--json", action="store_true", help="print JSON at the end, and the table on stderr")
    add("--out", type=Path, metavar="FILE", help="keep the rows here as JSON, as they finish")
    options = parser.parse_args(argv)
    try:
        peers = read_peers(options.peers) if options.peers else {}
    except (OSError, ValueError) as error:
        parser.error(f"--peers: {error}")
    if options.out and not options.out.parent.is_dir():
        parser.error(f"--out: there is no folder {options.out.parent}")
    return Bench(options.model, peers), options


if __name__ == "__main__":
    sys.exit(main())
