"""Claims `twinpool worker` processes for a router, which then drives their ranks directly."""

import contextlib
import logging
import secrets
from collections import Counter
from functools import cached_property

import aiohttp
import msgspec

from orchestrator.backends.base import Backend, Connection, ListedWorker, UnfitWorker
from orchestrator.backends.twinpool.channel import MailboxChannel
from orchestrator.backends.twinpool.membership import (
    WorkerInfo,
    advertised_address,
    cluster_secret,
    secret_tag,
)
from orchestrator.router.fleet import State
from orchestrator.router.router import Router
from wire_protocol.config.settings import ModelOptions, RouteSettings
from wire_protocol.errors import RequestError, StartupError
from wire_protocol.loopback import is_loopback
from wire_protocol.ranks import PROTOCOL_VERSION, Claim, Role

log = logging.getLogger(__name__)

IGNORED_CLAIMS = 2  # This many in a row may just be on their way.


class TwinpoolBackend(Backend[WorkerInfo]):
    name = "Twinpool"

    def __init__(
        self, settings: RouteSettings, session: aiohttp.ClientSession, roles: set[Role]
    ) -> None:
        super().__init__(settings, session, roles)
        self._incarnation = secrets.token_hex(8)
        self._fingerprint: str | None = None
        self._leaving: set[ListedWorker] = set()
        self._ignored_claims: Counter[ListedWorker] = Counter()

    @cached_property
    def _secret(self) -> bytes:
        return cluster_secret(self.settings)

    async def identify(self, worker: ListedWorker) -> WorkerInfo | None:
        if (info := (await self.ask_object(worker, "/server_info")).get("twinpool")) is None:
            return None
        if not isinstance(info, dict) or info.get("protocol") != PROTOCOL_VERSION:
            raise UnfitWorker(f"{worker.url} runs another version of Twinpool than this router.")
        return msgspec.convert(info, WorkerInfo)

    def check(self, worker: ListedWorker, info: WorkerInfo) -> bool:
        if info.secret_tag != secret_tag(self._secret):
            raise UnfitWorker(
                f"{worker.url} has another cluster secret than this router. "
                "Give both the same TWINPOOL_CLUSTER_SECRET."
            )
        if self._fingerprint and info.fingerprint not in (None, self._fingerprint):
            raise UnfitWorker(f"{worker.url} has other weights or KV pages than the other workers.")
        if is_loopback(info.bootstrap.host) and not is_loopback(worker.host):
            raise UnfitWorker(
                f"{worker.url} advertises a loopback address. Set its --advertise-host."
            )
        return info.state is State.READY and info.fingerprint is not None

    def connect(
        self, listed: list[ListedWorker], ready: dict[ListedWorker, WorkerInfo]
    ) -> Connection:
        settings, infos = self.settings, list(ready.values())
        if settings.pass_through:
            raise StartupError("--pass-through is for SGLang or vLLM workers, not Twinpool's.")
        first, model = infos[0], settings.model or infos[0].model
        self._fingerprint = first.fingerprint
        options = ModelOptions(
            revision=settings.revision or (first.revision if model == first.model else None),
            hf_overrides=settings.hf_overrides or first.hf_overrides,
        )
        hosts = [worker.host for worker in listed] + [info.bootstrap.host for info in infos]
        is_local = all(map(is_loopback, hosts)) and not settings.advertise_host
        host = first.bootstrap.host if is_local else advertised_address(settings)
        channel = MailboxChannel(host, self._secret)
        context_length = min(info.context_length for info in infos)
        return Connection(channel, first.model_name, context_length, (model, options))

    def update(self, router: Router, worker: ListedWorker, info: WorkerInfo | None) -> int:
        if not info or info.state is State.STARTING or info.fingerprint is None:
            return 0
        if info.context_length < router.context_length:
            log.warning("%s limits sequences to %d tokens", worker.url, info.context_length)
            router.limit_context(info.context_length)
        is_leaving = may_leave = info.state is State.DRAINING
        with contextlib.suppress(RequestError):  # It is raised if none of its ranks has joined.
            if is_leaving:
                may_leave = router.begin_drain(worker.id)
                self._leaving.add(worker)
            elif worker in self._leaving:
                router.resume(worker.id)
                self._leaving.remove(worker)
        if not router.closing or router.busy:  # A router that is done lets its workers go.
            claim = Claim(self._incarnation, router.address, worker.id, worker.role, may_leave)
            router.channel.send(info.bootstrap, claim)
        is_ours = info.router in (None, self._incarnation)
        self._ignored_claims[worker] = 0 if is_ours else self._ignored_claims[worker] + 1
        if self._ignored_claims[worker] > IGNORED_CLAIMS:
            raise UnfitWorker(f"{worker.url} has been taken over by another router.")
        return 0 if is_leaving else info.dp_size
