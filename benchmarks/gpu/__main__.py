"""Checks the CUDA path and measures it against the card's own limits: `python -m benchmarks.gpu`.

It needs no Ray, no network and no weights.
"""

import argparse
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from benchmarks.gpu import harness
from benchmarks.gpu.results import Card, Results, find_card, summary
from benchmarks.gpu.stages import STAGES, Stage, waves

EMULATOR = Card("Emulator", gib=0, driver="")  # It has no room, so its stages take turns.


def main(arguments: Sequence[str] | None = None, stages: Sequence[Stage] = STAGES) -> int:
    names = [stage.name for stage in stages]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", metavar="A,B", help=", ".join(names))
    parser.add_argument("--out", type=Path, metavar="DIR", help="for results.json and check.log")
    parser.add_argument("--emulated", "--tiny", action="store_true", help="toy sizes, on the CPU")
    args = parser.parse_args(arguments)
    wanted = ",".join(args.only or names).split(",")
    if unknown := [name for name in wanted if name not in names]:
        parser.error(f"there is no stage {unknown[0]!r}; choose from {', '.join(names)}")
    card = EMULATOR if args.emulated else find_card()
    if not card:
        parser.error("nvidia-smi shows no GPU; --emulated needs none")
    out = args.out or Path(tempfile.mkdtemp(prefix="gpu-check-"))
    out.mkdir(parents=True, exist_ok=True)
    print(f"Writing to {out}", flush=True)

    results = Results(card)
    plan = waves((stage for stage in stages if stage.name in wanted), card.gib)
    try:
        with (
            (out / "check.log").open("w", buffering=1) as log,
            closing(harness.run(plan, args.emulated, log)) as outcomes,
        ):
            for outcome in outcomes:
                results.outcomes.append(outcome)
                results.save(out / "results.json")
                print(summary(outcome), flush=True)
    finally:
        print(f"\n{results.table()}", flush=True)
    return 0 if results.passed else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The stages then end with us.
    sys.exit(main())
