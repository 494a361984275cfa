"""A lone stream that copies from its prompt, and one that does not, with and without drafts."""

import colorsys
import heapq
import inspect
import shlex
import statistics
from collections.abc import Callable, Iterator

from benchmarks.table.bench import LLAMA, LLAMA_LOOKUP, Bench, Subject
from benchmarks.table.generation import LARGER_MODEL, OUTPUT, PROMPT
from benchmarks.table.load import SAMPLED, chat, decode_rate, lone_rate
from benchmarks.table.rows import Figure, Row, combine, in_turns
from tests.support.server import Server

EDIT_TOKENS, FREE_TOKENS = 160, 96
NO_DRAFTS = "--draft-tokens 0"


def _prose(start: str) -> str:
    """A paragraph of the essay on heaps in Python's library."""
    paragraphs = (" ".join(each.split()) for each in heapq.__about__.split("\n\n"))
    return next(paragraph for paragraph in paragraphs if paragraph.startswith(start))


def _code(function: Callable) -> str:
    return f"```python\n{inspect.getsource(function)}```"


def _with_typos(text: str) -> str:
    return text.replace(" the ", " teh ", 2).replace(" which ", " whcih ").replace("very", "vrey")


# SmolLM2-135M copies from half to all of each answer, though it often fails to make the edit.
EDITS = {
    "repeat a paragraph": "Repeat this text exactly:\n\n" + _prose("If this heap invariant"),
    "fix the typos": "Fix the typos in this text:\n\n" + _with_typos(_prose("Heaps are also very")),
    "rename a variable": "Rename the variable maxc to largest in this code:\n\n"
    + _code(colorsys.rgb_to_hls),
    "add type hints": "Add type hints to this function:\n\n" + _code(shlex.quote),
}
FREE_TEXT = (
    "Write a long story about a lighthouse keeper who finds a map.",
    "Explain in detail why the sky is blue, and why sunsets are red.",
    "Write an essay on what towns gain and lose from tourism.",
)


def rows(bench: Bench) -> Iterator[Row]:
    edits, free = {}, {}
    for name in (LLAMA, LLAMA_LOOKUP):
        with bench.peer(name) as peer:
            edits[name] = _edit_rates(peer)
            free[name] = peer.measure(_free_rate)
    # A few percent show only if the two take turns, so both are up, and one of them is idle.
    with bench.ours() as drafting, bench.ours(*NO_DRAFTS.split()) as plain:
        ours, edits[NO_DRAFTS] = _edit_rates(drafting), _edit_rates(plain)
        for task, rate in ours.items():
            yield Row(f"Lone stream: {task}", "tokens/s", rate, LLAMA, edits[LLAMA][task])
        for beside, theirs in edits.items():
            means = (combine(_mean, *rates.values()) for rates in (ours, theirs))
            name, target = "Lone stream that edits or quotes: all four", {LLAMA: 2}.get(beside)
            yield Row(name, "tokens/s", next(means), beside, next(means), target)
        rate, free[NO_DRAFTS] = in_turns([each.turn(_free_rate) for each in (drafting, plain)], 3)
        # At so high a temperature, the matches that lookup finds in the prompt predict little.
        turns = [each.turn(lone_rate, PROMPT, OUTPUT) for each in (drafting, plain)]
        missing, without = in_turns(turns, 9)
    for beside, theirs in free.items():
        target = {LLAMA: 0.9}.get(beside)
        yield Row("Lone stream of free text", "tokens/s", rate, beside, theirs, target)
    yield Row("Lone stream whose drafts miss", "tokens/s", missing, NO_DRAFTS, without, 0.97)


def draft_model(bench: Bench) -> Iterator[Row]:
    def measure(*options: str) -> tuple[Figure, Figure, Figure]:
        with bench.ours(*options, model=LARGER_MODEL) as server:
            return (
                server.measure(_edit_rate, EDITS["rename a variable"]),
                server.measure(_free_rate, FREE_TEXT[:2], {"temperature": 0}),
                server.measure(_free_rate, FREE_TEXT[:2]),
            )

    plain, drafted = measure(*NO_DRAFTS.split()), measure("--draft-model", bench.model)
    tasks = "rename a variable", "greedy free text", "sampled free text"
    for task, ours, theirs in zip(tasks, drafted, plain, strict=True):
        yield Row(f"SmolLM2-360M with --draft-model: {task}", "tokens/s", ours, NO_DRAFTS, theirs)


def _edit_rates(subject: Subject) -> dict[str, Figure]:
    """Once each, since a server that remembers its answers could draft a second from the first."""
    return {task: subject.measure(_edit_rate, prompt) for task, prompt in EDITS.items()}


def _edit_rate(server: Server, prompt: str) -> float:
    return decode_rate([chat(server, prompt, EDIT_TOKENS, {"temperature": 0})])


def _free_rate(
    server: Server, prompts: tuple[str, ...] = FREE_TEXT, sampling: dict = SAMPLED
) -> float:
    fields = sampling | {"seed": 0}  # so that both of our servers write the same text
    return decode_rate([chat(server, prompt, FREE_TOKENS, fields) for prompt in prompts])


def _mean(*rates: float) -> float:
    """The rate of writing as much for each task, which one fast task cannot carry."""
    return statistics.harmonic_mean(rates)
