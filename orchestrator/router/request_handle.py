"""The handle by which a dialect follows one job. It also opens and closes the job's record."""

import logging
import time

from orchestrator.observability.monitor import Monitor
from orchestrator.observability.record import Outcome
from orchestrator.router.contract import Listener, Route
from orchestrator.router.lifecycle import Lifecycle
from wire_protocol.dispatch import Leg
from wire_protocol.errors import RequestError
from wire_protocol.outputs import Finish, PromptReport, Token
from wire_protocol.request import TokenizedGenerateReqInput

log = logging.getLogger(__name__)


class _Nobody:
    def on_prompt(self, report: PromptReport) -> None:
        pass

    def on_token(self, choice: int, token: Token | None, finish: Finish | None) -> None:
        pass

    def on_error(self, error: RequestError) -> None:
        pass


class RouterHandle:
    """Stands between a job and its listener, so that a listener's bug ends only that job."""

    def __init__(
        self,
        lifecycle: Lifecycle,
        monitor: Monitor,
        request: TokenizedGenerateReqInput,
        listener: Listener,
        paired_leg: Leg | None = None,
    ) -> None:
        self._lifecycle = lifecycle
        self._listener = listener
        self._monitor = monitor
        reply_id = request.rid if isinstance(request.rid, str) else None
        waiting_since = 0.0 if request.output_ids else request.received_time
        record = monitor.open(reply_id, request.sampling_params.n, waiting_since)
        record.tenant = request.tenant
        try:
            self._job = lifecycle.submit(request, self, time.monotonic(), record, paired_leg)
        except Exception as error:
            monitor.close(record, error if isinstance(error, RequestError) else Outcome.FAILED)
            raise

    def stop(self, choice: int) -> None:
        self._lifecycle.stop(self._job, [self._job.choices[choice]])
        self._close_if_done()
        self._let_go_if_closed()

    def cancel(self) -> None:
        self._lifecycle.stop(self._job, self._job.choices)
        self._monitor.close(self._job.record, Outcome.CANCELLED)
        self._let_go_if_closed()

    def fail(self, error: RequestError) -> None:
        self._lifecycle.fail(self._job, error)

    def route(self, choice: int) -> Route:
        return self._job.choices[choice].route

    def on_prompt(self, report: PromptReport) -> None:
        try:
            self._listener.on_prompt(report)
        except Exception:
            self._give_up()

    def on_token(self, choice: int, token: Token | None, finish: Finish | None) -> None:
        try:
            if finish:
                self._close_if_done()
            self._listener.on_token(choice, token, finish)
        except Exception:
            self._give_up()
        if finish:
            self._let_go_if_closed()

    def on_error(self, error: RequestError) -> None:
        try:
            self._monitor.close(self._job.record, error)
            self._listener.on_error(error)
        except Exception:
            log.exception("request %s could not be told of its error", self._job.id)
        self._let_go_if_closed()

    def _close_if_done(self) -> None:
        if self._job not in self._lifecycle.jobs:
            self._monitor.close(self._job.record, Outcome.COMPLETED)

    def _let_go_if_closed(self) -> None:
        """Breaks the reference cycles, so that a request is freed without the garbage collector."""
        if self._job.record.outcome:
            self._listener = self._job.listener = _Nobody()

    def _give_up(self) -> None:
        log.exception("request %s could not be answered", self._job.id)
        self._lifecycle.stop(self._job, self._job.choices)
        self.on_error(RequestError("internal error", status=500))
