"""Makes the prompts and arrival times of a run."""

import random
import re

from orchestrator.tools.workloads import Item
from wire_protocol.errors import StartupError

# Each is one token, after a space, in the common vocabularies.
_WORDS = """
    time year people way day man thing woman life child world school state family student group
    country problem hand part place case week company system program question work number night
    point home water room mother area money story fact month book eye job word business side kind
    head house service friend father power hour game line end member law car city name team idea
"""
WORDS = _WORDS.split()
_RUN = random.getrandbits(64)  # A second run must find nothing in the prefix cache.


def parse_lengths(text: str, option: str) -> range:
    """Reads `128` or `64-512`."""
    if match := re.fullmatch(r"(\d{1,7})(?:-(\d{1,7}))?", text):
        low, high = int(match[1]), int(match[2] or match[1])
        if 1 <= low <= high:
            return range(low, high + 1)
    raise StartupError(f"Bad value for {option}. Give a length or a range, such as 128 or 64-512.")


def synthetic_mix(
    count: int, rate: float | None, inputs: range, outputs: range, seed: int
) -> list[Item]:
    """Makes Poisson arrivals at `rate` a second, or all at once. Sizes do not depend on it."""
    draws = random.Random(seed)
    items, clock = [], 0.0
    for _ in range(count):
        items.append(
            Item(clock / rate if rate else 0.0, draws.choice(inputs), draws.choice(outputs))
        )
        clock += draws.expovariate(1.0)
    return items


def at_rate(items: list[Item], rate: float) -> list[Item]:
    """Rescales the arrivals to a mean of `rate` a second."""
    stretch = (len(items) - 1) / rate / (items[-1].arrival or 1)
    return [item._replace(arrival=item.arrival * stretch) for item in items]


def prompt_for(item: Item) -> str:
    """Returns the item's text. Within a run, equal blocks are equal words."""
    words = []
    for block, tokens in item.pieces():
        draws = random.Random(None if block is None else f"{_RUN} {block}")
        words += draws.choices(WORDS, k=tokens)
    return " ".join(words)
