"""A router and real ranks in this process, on real sockets and with no Ray."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from orchestrator.backends.twinpool.channel import MailboxChannel
from orchestrator.router.policy.targets import Targets
from orchestrator.router.router import Router
from wire_protocol.ranks import RankSettings, Role
from wire_protocol.request import SamplingParams, TokenizedGenerateReqInput
from worker_host.host import run_rank

SECRET = b"a secret for tests"


def make_request(prompt, max_new_tokens=4, sampling=None, **fields):
    sampling = {"seed": 1, "ignore_eos": True} | (sampling or {})
    params = SamplingParams(max_new_tokens=max_new_tokens, **sampling)
    return TokenizedGenerateReqInput(
        input_ids=list(prompt), sampling_params=params, created_time=time.time(), **fields
    )


class Answer:
    def __init__(self, router, request):
        self.tokens = [[] for _ in range(request.sampling_params.n)]
        self.prompt = None
        self._open = len(self.tokens)
        self._done = asyncio.get_running_loop().create_future()
        self.handle = router.submit(request, self)

    def __await__(self):
        return self._done.__await__()

    @property
    def route(self):
        return self.handle.route(0)

    def ids(self, choice=0):
        return [token.id for token in self.tokens[choice]]

    def on_prompt(self, report):
        self.prompt = report

    def on_token(self, choice, token, finish):
        self.tokens[choice] += [token] if token else []
        self._open -= bool(finish)
        if not self._open:
            self._done.set_result(self)

    def on_error(self, error):
        self._done.set_exception(error)


async def until(condition, seconds=300):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.02)


async def until_idle(router):
    await asyncio.sleep(0.3)  # for a heartbeat that is newer than the last request
    await until(lambda: not any(w["pages"]["held"] for w in router.workers()), 30)


@contextlib.asynccontextmanager
async def cluster(
    folder,
    *,
    disaggregate="always",
    kv_cache_tokens=2048,
    context_length=None,
    pools=None,
    tenant_count=1,
    stops=None,
    **settings,
):
    """`pools` has further settings by role, and `stops` the events that end their ranks."""
    settings["kv_cache_tokens"] = kv_cache_tokens
    pools = {role: settings | (pools or {}).get(role, {}) for role in Role}
    stops = stops or {role: threading.Event() for role in Role}
    router = Router(
        MailboxChannel("127.0.0.1", SECRET),
        disaggregate=disaggregate,
        targets=Targets(),
        context_length=context_length or kv_cache_tokens,
        expected_ranks=sum(pool.get("dp_size", 1) for pool in pools.values()),
        tenant_count=tenant_count,
    )
    async with router:
        threads = ThreadPoolExecutor()
        ranks = [
            threads.submit(
                run_rank,
                RankSettings(
                    model=str(folder),
                    group=f"{role}-0",
                    role=role,
                    router=router.address,
                    **pools[role],
                ),
                SECRET,
                stops[role],
            )
            for role in Role
        ]
        try:
            await until(lambda: router.ready or any(rank.done() for rank in ranks))
            yield router
            await until_idle(router)
        finally:
            router.closing = True
            for stop in stops.values():
                stop.set()
            await asyncio.gather(*map(asyncio.wrap_future, ranks))
            threads.shutdown()
