"""A prefill rank and a decode rank share the card under mixed load, and one of them is killed."""

import asyncio
import contextlib
import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import uvloop

from benchmarks.gpu.mixed_load import Exchange, MixedLoad, Shape, finish
from benchmarks.gpu.models import LLAMA_8B, write_config
from benchmarks.gpu.ranks import Ranks
from benchmarks.gpu.report import Report
from engine_core.config.model import ModelConfig
from orchestrator.router.router import Router
from tests.support.cluster import make_request, until_idle
from wire_protocol.ranks import Role

REAL, TOY = Shape((2, 8, 40), 400, 200), Shape((2, 24), 40, 80)
POOL_PROMPTS = 10  # A pool holds this many of the longest prompts.
PHASE_SECONDS = 5  # The load runs this long before the kill, and again after the restart.
RESCORED = 96
# Random weights give logits with a spread of 1, and bf16 rounds the largest to steps of 1/32.
NEAR_TIE = 5 / 32


def run(report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = LLAMA_8B | {"num_hidden_layers": 2}
        uvloop.run(_soak(report, write_config(config, Path(folder), report.emulated)))


async def _soak(report: Report, folder: Path) -> None:
    shape, seconds = (TOY, 0) if report.emulated else (REAL, PHASE_SECONDS)
    tokens = POOL_PROMPTS * shape.longest_prompt
    ranks = Ranks(folder, list(Role), report.emulated, kv_cache_tokens=tokens)
    async with ranks.running() as router:
        print("The ranks are up.")
        load = MixedLoad(router, ModelConfig.load(folder).vocab_size, shape)
        with report.attempt("The load runs to its end"):
            await _keep_busy(ranks, load, seconds)
            await _kill_and_restart(ranks, load, max(shape.bursts))
            await _keep_busy(ranks, load, seconds)
        _judge_answers(report, load.exchanges)
        _describe(report, router, load.exchanges)
        ranks.check()
        await _judge_tokens(report, router, load.exchanges)
        with contextlib.suppress(TimeoutError):
            await until_idle(router)
        held = sum(worker["pages"]["held"] for worker in router.workers())
        report.verdict("Pages held at the end", str(held), "0", held == 0)
        ranks.check()


async def _keep_busy(ranks: Ranks, load: MixedLoad, seconds: float) -> None:
    end = time.monotonic() + seconds
    while True:
        await load.cycle()
        ranks.check()
        if time.monotonic() > end:
            return


async def _kill_and_restart(ranks: Ranks, load: MixedLoad, count: int) -> None:
    """The prefill rank dies amid handoffs, while the decode rank has its pool mapped."""
    burst = load.send(count)
    await ranks.until(lambda: any(each.tokens[0] for each in burst), 30)
    burst += load.send(count // 4)
    await asyncio.sleep(0)  # This lets the router send them.
    ranks.kill(Role.PREFILL)
    ranks.start(Role.PREFILL)
    await finish(burst)  # The decode rank serves them alone.
    await ranks.until(ranks.have_joined)
    print("The killed rank is back.")


def _judge_answers(report: Report, exchanges: list[Exchange]) -> None:
    kept = [each for each in exchanges if not each.aborted]
    errors = [str(each.error) for each in exchanges if each.error]
    whole = sum(map(_is_whole, kept))
    measured = f"{whole} of {len(kept)}; {len(errors)} failed {errors[0] if errors else ''}"
    passed = whole == len(kept) and not errors
    report.verdict("Requests with exactly their tokens", measured, "all not aborted", passed)
    values = list(_logprobs(exchanges))
    finite = sum(value is not None and math.isfinite(value) for value in values)
    report.verdict(
        "Finite logprobs", f"{finite} of {len(values)}", "all", 0 < finite == len(values)
    )


def _is_whole(exchange: Exchange) -> bool:
    wanted = exchange.request.sampling_params.max_new_tokens
    return all(len(tokens) == wanted for tokens in exchange.tokens)


def _logprobs(exchanges: list[Exchange]) -> Iterator[float | None]:
    for exchange in exchanges:
        if exchange.request.return_logprob:
            for token in (token for tokens in exchange.tokens for token in tokens):
                yield token.logprob
                yield token.top[-1][1] if token.top else None


def _describe(report: Report, router: Router, exchanges: list[Exchange]) -> None:
    routes = [route for each in exchanges for route in each.routes]
    counts = {
        "aborts": sum(each.aborted for each in exchanges),
        "cache hits": sum(bool(each.prompt and each.prompt.cached_tokens) for each in exchanges),
        "pre-emptions": sum(route.preemptions for route in routes),
        "recoveries": sum(route.attempts - 1 for route in routes),
        "drafts accepted": sum(worker["drafts"]["accepted"] for worker in router.workers()),
    }
    measured = ", ".join(f"{count} {name}" for name, count in counts.items())
    report.row("What the load met", measured, "some of each", all(counts.values()))

    moved = [route for route in routes if route.transport]
    used, wanted = {route.transport for route in moved}, "shm" if report.emulated else "cuda-ipc"
    report.verdict("Handoffs", f"{len(moved)} by {sorted(used)}", wanted, used == {wanted})
    if moved:
        median = statistics.median(route.handoff_ms for route in moved)
        report.row("Median `handoff_ms`, on a shared card", f"{median:.2f} ms")


async def _judge_tokens(report: Report, router: Router, exchanges: list[Exchange]) -> None:
    """Answers are scored afresh, so that a near-tie does not hide the tokens after it."""
    answers = [
        (exchange, choice)
        for exchange in reversed(exchanges)
        for choice, tokens in enumerate(exchange.tokens)
        if tokens and (exchange.is_greedy or exchange.request.return_logprob)
    ]
    answers.sort(key=lambda answer: not _was_disturbed(*answer))
    half = RESCORED // 2
    scorings = {each: _score(router, *each) for each in answers[:half] + answers[half:][-half:]}
    await finish(list(scorings.values()))
    behind, apart = [], []
    for (exchange, choice), scoring in scorings.items():
        if scoring.error:
            raise scoring.error
        for token, scored in zip(exchange.tokens[choice], scoring.prompt.scored[1:], strict=True):
            if exchange.is_greedy:
                behind.append(scored.top[0][1] - scored.logprob)
            if token.logprob is not None:
                apart.append(abs(token.logprob - scored.logprob))
    for figure, gaps in ("Greedy tokens behind the best", behind), ("Logprobs off", apart):
        measured = f"at most {max(gaps, default=math.nan):.3f} over {len(gaps)} tokens"
        passed = bool(gaps) and all(gap <= NEAR_TIE for gap in gaps)
        report.verdict(f"{figure}, when scored afresh", measured, f"{NEAR_TIE:.3f}", passed)


def _was_disturbed(exchange: Exchange, choice: int) -> bool:
    route = exchange.routes[choice]
    return route.attempts > 1 or route.preemptions > 0


def _score(router: Router, exchange: Exchange, choice: int) -> Exchange:
    prompt = exchange.request.input_ids
    request = make_request(
        prompt + exchange.ids(choice),
        max_new_tokens=1,
        return_logprob=True,
        logprob_start_len=len(prompt) - 1,
        top_logprobs_num=1,
        cache_salt=f"{id(exchange)} {choice}",  # It must trust no page from the load.
    )
    return Exchange(router, request)
