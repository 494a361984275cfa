"""Measures another engine's `Costs` from outside, by when its tokens arrive."""

import asyncio
import random
import secrets
import statistics
import time
from collections.abc import Awaitable, Callable, Sequence
from operator import sub

from engine_core.runner.cost_model import FittedCostModel
from orchestrator.backends.proxy.upstream import together
from orchestrator.backends.tokens.protocol import TokenSink
from orchestrator.router.policy.load import Load
from wire_protocol.costs import Work
from wire_protocol.errors import RequestError
from wire_protocol.outputs import Finish, Token
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput

SHORT_PROMPT_TOKENS, OUTPUT_TOKENS, STREAMS = 8, 12, 8
PROMPT_TOKENS = (128, 512, 2048, 8192)  # These are tried in turn, until one is slow.
SLOW_PROMPT_SECONDS = 0.25
CALIBRATION_SECONDS = 600.0  # An engine may compile kernels for its first requests.
FIRST_COPY_SHARE = 0.1  # Until a handoff has been timed, a copy costs this much of a prefill.
_PLAIN_IDS = range(40, 100)  # No vocabulary lacks these, or uses them to mark an image.

Generate = Callable[[TokenizedGenerateReqInput, TokenSink], Awaitable[None]]


def prompt_work(cached: int, tokens: int) -> Work:
    return Work(1, tokens - cached, 1, (tokens**2 - cached**2) / 2)


class _Stopwatch:
    def __init__(self) -> None:
        self.started = time.monotonic()
        self.prefill_seconds = 0.0
        self.token_times: list[float] = []

    @property
    def gap_seconds(self) -> float:
        """The mean over the later tokens, by when all the streams of a batch have begun."""
        later = self.token_times[len(self.token_times) // 3 :]
        return max(statistics.mean(map(sub, later[1:], later)), 1e-5)

    def on_prefilled(self, cached_tokens: int | None, scored: Sequence[Token] = ()) -> None:
        self.prefill_seconds = self.prefill_seconds or time.monotonic() - self.started

    def on_first_token(self, token: Token, finish: Finish | None) -> bool:
        return False

    def on_tokens(self, tokens: Sequence[Token], finish: Finish | None) -> None:
        self.token_times += [time.monotonic()] * len(tokens)


async def calibrate(generate: Generate, context_length: int) -> FittedCostModel:
    """Times a few requests of different shapes on an idle worker."""

    async def timed(prompt_tokens: int, output_tokens: int) -> _Stopwatch:
        request = TokenizedGenerateReqInput(
            rid=f"calibration-{secrets.token_hex(8)}",
            input_ids=random.choices(_PLAIN_IDS, k=prompt_tokens),
            sampling_params=SamplingParams(
                max_new_tokens=output_tokens, temperature=0, ignore_eos=True
            ),
            cache_salt=secrets.token_hex(8),
        )
        watch = _Stopwatch()
        await generate(request, watch)
        if len(watch.token_times) != output_tokens:
            raise RequestError("it did not return the token ids that were asked for", status=502)
        return watch

    async with asyncio.timeout(CALIBRATION_SECONDS):
        await timed(SHORT_PROMPT_TOKENS, 2)  # The first request is not the cost of a step.
        lone = await timed(SHORT_PROMPT_TOKENS, OUTPUT_TOKENS)
        async with together() as group:
            batch = [
                group.create_task(timed(SHORT_PROMPT_TOKENS, OUTPUT_TOKENS)) for _ in range(STREAMS)
            ]
        batch_seconds = statistics.median(task.result().gap_seconds for task in batch)
        samples = [(Work(1, 1, 1), lone.gap_seconds), (Work(1, STREAMS, STREAMS), batch_seconds)]
        for tokens in sorted({min(each, context_length // 2) for each in PROMPT_TOKENS}):
            # What a short prompt takes beyond one step is spent in HTTP, and delays no other.
            added = (await timed(tokens, 1)).prefill_seconds - lone.prefill_seconds
            seconds = lone.gap_seconds + max(added, 0)
            samples.append((prompt_work(0, tokens), seconds))
            if seconds > SLOW_PROMPT_SECONDS:
                break
    return FittedCostModel(samples, FIRST_COPY_SHARE * seconds / tokens, chunk_tokens=tokens)


class CostMeter:
    """Feeds a rank's cost model those live timings in which one kind of work ran alone."""

    def __init__(self, model: FittedCostModel, load: Load) -> None:
        self._model = model
        self._load = load
        self._gaps, self._gap_seconds = 0, 0.0
        self._prompted = 0.0  # The rank last had a prompt to read at this time.
        self._lone_prompt: object = None

    def begin_prompt(self, owner: object) -> None:
        is_idle = len(self._load.prompts) <= 1 and self._streams <= 1
        self._lone_prompt = owner if is_idle and self._lone_prompt is None else False

    def end_prompt(self, owner: object, work: Work | None, seconds: float) -> None:
        if self._lone_prompt is owner and work:
            self._model.observe(work, seconds)
        self._lone_prompt, self._prompted = None, time.monotonic()

    def count_gap(self, since: float, now: float, tokens: int) -> None:
        if since > self._prompted and not self._load.prompts:
            self._gaps += tokens
            self._gap_seconds += now - since

    def count_copy(self, tokens: int, seconds: float) -> None:
        """`seconds` run from the end of the prefill to the end of decode's first step."""
        if not self._load.prompts:
            step_seconds = self._load.decode_step(self._model.costs)
            self._model.observe_copy(tokens, max(seconds - step_seconds, 0))

    def tick(self) -> None:
        if self._gaps and (streams := self._streams) > 0:
            context = self._load.context - self._load.coming_context
            work = Work(1, streams, streams, 0, context)
            self._model.observe(work, self._gap_seconds / self._gaps)
        self._gaps, self._gap_seconds = 0, 0.0
        self._model.refit()

    @property
    def _streams(self) -> int:
        return self._load.streams - self._load.coming_streams
