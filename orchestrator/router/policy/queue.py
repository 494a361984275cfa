"""The order in which waiting requests are tried: fair between tenants, then between batches."""

from collections.abc import Iterator
from itertools import chain, islice, zip_longest

from sortedcontainers import SortedKeyList

from orchestrator.router.job import Job


class _Line:
    """One tenant's requests, by priority, then round, then arrival.

    A round has one prompt of each batch. A lone prompt joins the next round, so without batches
    there is only one.
    """

    def __init__(self) -> None:
        self.jobs: SortedKeyList[Job, tuple[int, int, float]] = SortedKeyList(
            key=lambda job: (job.priority, job.round, job.accepted)
        )
        self.round = 0  # This is the latest round from which a batch's prompt has started.
        self._last_batch = self._last_round = 0  # A batch's prompts come one after another.

    def add(self, job: Job) -> None:
        batch = job.request.batch
        follows = batch and batch == self._last_batch
        job.round = 1 + (self._last_round if follows else self.round)
        self._last_batch, self._last_round = batch, job.round
        self.jobs.add(job)


class FairQueue:
    """The tenant that has been served least goes first. Work counts only while some wait."""

    def __init__(self) -> None:
        self._lines: dict[str, _Line] = {}
        self._served: dict[str, float] = {}  # Each tenant has had these seconds of predicted work.

    def __len__(self) -> int:
        return sum(len(line.jobs) for line in self._lines.values())

    @property
    def first(self) -> Job | None:
        return self._in_turn()[0].jobs[0] if self._lines else None

    def at(self, index: int) -> Job | None:
        """The tenants alternate, so that one whose requests cannot start hides no other's."""
        abreast = zip_longest(*(line.jobs for line in self._in_turn()))
        jobs: Iterator[Job] = filter(None, chain.from_iterable(abreast))
        return next(islice(jobs, index, None), None)

    def add(self, job: Job) -> None:
        tenant = job.request.tenant
        if tenant not in self._lines:
            self._catch_up(tenant)
            self._lines[tenant] = _Line()
        self._lines[tenant].add(job)

    def discard(self, job: Job) -> None:
        if line := self._lines.get(job.request.tenant):
            line.jobs.discard(job)
            if not line.jobs:
                del self._lines[job.request.tenant]
            if not self._lines:
                self._served.clear()

    def count_start(self, job: Job, seconds: float) -> None:
        """Charges the tenant. Call this for every job, and before `discard` if the job waited."""
        if not self._lines:
            return
        tenant = job.request.tenant
        self._catch_up(tenant)
        self._served[tenant] += seconds
        if job.request.batch and (line := self._lines.get(tenant)):
            line.round = max(line.round, job.round)

    def is_owed(self, job: Job) -> bool:
        """Whether the job is first, and another tenant has been served more than its own."""
        if len(self._served) < 2 or job is not self.first:
            return False
        return self._served[job.request.tenant] < max(self._served.values())

    def _in_turn(self) -> list[_Line]:
        """A newcomer starts level with the least served, and wins that tie."""
        names = [*reversed(self._lines)]
        names.sort(key=self._served.__getitem__)
        return [self._lines[name] for name in names]

    def _catch_up(self, tenant: str) -> None:
        """A tenant saves up no turns while it asks for none."""
        least = min((self._served[name] for name in self._lines), default=0.0)
        self._served[tenant] = max(self._served.get(tenant, 0.0), least)
