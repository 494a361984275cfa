"""Keeps Twinpool workers claimed for a router, which then drives their ranks as `serve` does."""

import asyncio
import contextlib
import logging
import secrets
import sys

import aiohttp

from orchestrator.backends.discovery import Engine, Found, Listed, Unfit, check_engine, identify
from orchestrator.backends.twinpool.membership import (
    WorkerInfo,
    WorkerState,
    secret_tag,
)
from orchestrator.router.router import Router
from wire_protocol.errors import RequestError
from wire_protocol.loopback import is_loopback
from wire_protocol.ranks import Claim, Role

log = logging.getLogger(__name__)

CLAIM_SECONDS = 0.5
IGNORED_CLAIMS = 2  # this many in a row may only be on their way


def check_own(worker: Listed, found: Found, secret: bytes, model: WorkerInfo | None) -> WorkerInfo:
    """`model` is a worker that serves the router's model, if that is known."""
    check_engine(worker, found, Engine.TWINPOOL)
    assert found.own
    if found.own.secret_tag != secret_tag(secret):
        raise Unfit(
            f"{worker.url} has another cluster secret than this router. "
            "Give both the same TWINPOOL_CLUSTER_SECRET."
        )
    if model and found.own.fingerprint not in (None, model.fingerprint):
        raise Unfit(f"{worker.url} has other weights or KV pages than the other workers.")
    if is_loopback(found.own.bootstrap.host) and not is_loopback(worker.host):
        raise Unfit(f"{worker.url} advertises a loopback address. Set its --advertise-host.")
    return found.own


class Claims:
    def __init__(
        self,
        router: Router,
        session: aiohttp.ClientSession,
        secret: bytes,
        model: WorkerInfo,
        roles: set[Role],
    ) -> None:
        self._router = router
        self._session = session
        self._secret = secret
        self._model = model
        self._roles = roles  # of the pools that have a worker listed
        self._incarnation = secrets.token_hex(8)
        self._ranks: dict[Listed, int] = {}  # that are ready for work
        self._leaving: set[Listed] = set()

    @property
    def has_each_pool(self) -> bool:
        return {worker.role for worker, ranks in self._ranks.items() if ranks} == self._roles

    async def keep(self, worker: Listed) -> None:
        """For ever. The worker may be down, restart, or be taken by another router meanwhile."""
        problem, ignored = None, 0
        while True:
            ranks = 0
            try:
                if found := await identify(self._session, worker):
                    info = check_own(worker, found, self._secret, self._model)
                    ranks = self._claim(worker, info)
                    ignored = 0 if info.router in (None, self._incarnation) else ignored + 1
                    if ignored > IGNORED_CLAIMS:
                        raise Unfit(f"{worker.url} has been taken over by another router.")
                    problem = None
            except Unfit as unfit:
                if str(unfit) != problem:
                    log.warning("%s", unfit)
                problem = str(unfit)
            self._ranks[worker] = ranks
            expected = sum(self._ranks.values()) if self.has_each_pool else sys.maxsize
            self._router.expected_ranks = expected
            await asyncio.sleep(CLAIM_SECONDS)

    def _claim(self, worker: Listed, info: WorkerInfo) -> int:
        """Returns how many ranks it has for new work."""
        router = self._router
        if info.state is WorkerState.STARTING or info.fingerprint is None:
            return 0
        if info.context_length < router.context_length:
            log.warning("%s limits sequences to %d tokens", worker.url, info.context_length)
            router.limit_context(info.context_length)
        is_leaving = may_leave = info.state is WorkerState.DRAINING
        with contextlib.suppress(RequestError):  # none of its ranks has joined
            if is_leaving:
                may_leave = router.begin_drain(worker.id)
                self._leaving.add(worker)
            elif worker in self._leaving:
                router.resume(worker.id)
                self._leaving.remove(worker)
        claim = Claim(self._incarnation, router.address, worker.id, worker.role, may_leave)
        router.send_claim(info.bootstrap, claim)
        return 0 if is_leaving else info.dp_size
