"""Bursts of requests of every kind, some of which are aborted."""

import asyncio
import random
from dataclasses import dataclass
from typing import Any

from orchestrator.router.contract import Route
from orchestrator.router.router import Router
from tests.support.cluster import Answer, make_request
from wire_protocol.errors import RequestError
from wire_protocol.outputs import Finish, Token
from wire_protocol.request import TokenizedGenerateReqInput

GREEDY = {"temperature": 0.0}
SAMPLING: tuple[dict[str, Any], ...] = (
    GREEDY,
    GREEDY,
    {"top_p": 0.9},
    {"top_k": 40, "min_p": 0.05, "temperature": 0.7},
    {"n": 3, "top_p": 0.95},
    {"frequency_penalty": 0.5, "presence_penalty": 0.5, "repetition_penalty": 1.2},
)
ABORTED_SHARE = 0.15
PREFIXES = 3
BURST_SECONDS = 60


@dataclass(frozen=True)
class Shape:
    bursts: tuple[int, ...]  # Small bursts leave room for drafts, and large ones overfill a pool.
    longest_prompt: int
    longest_output: int


class Exchange(Answer):
    """A request, and what became of it."""

    def __init__(
        self, router: Router, request: TokenizedGenerateReqInput, abort_after: int | None = None
    ) -> None:
        self.request = request
        self.error: RequestError | None = None
        self.aborted = False
        self._abort_after = abort_after
        super().__init__(router, request)
        if abort_after == 0:
            asyncio.get_running_loop().call_later(0.002, self._abort)  # while it is prefilled

    @property
    def routes(self) -> list[Route]:
        return [self.handle.route(choice) for choice in range(len(self.tokens))]

    @property
    def is_greedy(self) -> bool:
        return self.request.sampling_params.temperature == 0

    def on_token(self, choice: int, token: Token | None, finish: Finish | None) -> None:
        super().on_token(choice, token, finish)
        if len(self.tokens[choice]) == self._abort_after:
            self._abort()

    def on_error(self, error: RequestError) -> None:
        self.error = error
        self._done.set_result(self)

    def _abort(self) -> None:
        if not self._done.done():
            self.aborted = True
            self.handle.cancel()
            self._done.set_result(self)


class MixedLoad:
    def __init__(self, router: Router, vocab_size: int, shape: Shape) -> None:
        self.exchanges: list[Exchange] = []
        self._router = router
        self._vocabulary = range(vocab_size)
        self._shape = shape
        self._random = random.Random(0)
        self._prefixes = [self._tokens(shape.longest_prompt // 2) for _ in range(PREFIXES)]

    def send(self, count: int) -> list[Exchange]:
        burst = [self._exchange() for _ in range(count)]
        self.exchanges += burst
        return burst

    async def cycle(self) -> None:
        for count in self._shape.bursts:
            await finish(self.send(count))

    def _exchange(self) -> Exchange:
        draws, shape = self._random, self._shape
        prefix = draws.choice([[], [], *self._prefixes])
        prompt = prefix + self._tokens(shape.longest_prompt - len(prefix))
        output = draws.randint(1, shape.longest_output)
        sampling = draws.choice(SAMPLING) | {"seed": draws.getrandbits(30)}
        fields = draws.choice([{}, {"return_logprob": True, "top_logprobs_num": 2}])
        abort_after = None
        if draws.random() < ABORTED_SHARE:
            abort_after = draws.choice([0, 1, draws.randint(1, output)])
        return Exchange(self._router, make_request(prompt, output, sampling, **fields), abort_after)

    def _tokens(self, most: int) -> list[int]:
        return self._random.choices(self._vocabulary, k=self._random.randint(1, most))


async def finish(burst: list[Exchange]) -> None:
    async with asyncio.timeout(BURST_SECONDS):
        for exchange in burst:
            await exchange
