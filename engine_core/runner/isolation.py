"""Keeps a request that breaks a step from taking the rest of its batch with it."""

import logging

from engine_core.batch import Batch, SpanResult
from engine_core.runner.model_runner import Runner
from wire_protocol.errors import RankError, RequestError

log = logging.getLogger(__name__)


def run_isolated(runner: Runner, batch: Batch) -> list[SpanResult]:
    try:
        return runner.run(batch)
    except RankError:
        raise
    except Exception as error:
        if len(batch.spans) > 1:
            return [
                run_isolated(runner, Batch([span], [] if index else batch.copies))[0]
                for index, span in enumerate(batch.spans)
            ]
        if not batch.spans:
            raise
        log.exception("request %s broke a step", batch.spans[0].sequence.rid)
        message = f"the model failed on this request ({type(error).__name__})"
        return [SpanResult(error=RequestError(message, status=500))]
