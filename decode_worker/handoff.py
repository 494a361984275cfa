"""The receiver's half of a handoff: queues an offered prompt for pages, then starts its streams."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from decode_worker.scheduler import DecodeScheduler
from engine_core.batch import Sequence
from wire_protocol.outputs import AnyEvent, Cause, HandoffReport, TokenReport
from wire_protocol.rooms import Commit

log = logging.getLogger(__name__)


@dataclass
class DecodeHandoffs:
    """The `Owner` of a rank's `Receiver`."""

    scheduler: DecodeScheduler
    report: Callable[[AnyEvent], None]
    fork: Callable[[Sequence, list[TokenReport]], None]
    end: Callable[[str, Cause | None], None]

    def on_offered(self, sequence: Sequence) -> None:
        self.scheduler.expect(sequence)

    def on_arrived(self, sequence: Sequence, commit: Commit, handoff: HandoffReport) -> None:
        """Reports the first tokens again, in case the source's own report never arrives."""
        self.report(handoff)
        self.report(replace(commit.prompt, rid=sequence.rid))  # paired legs have different ids
        for first in commit.first_tokens:
            self.report(replace(first, rid=sequence.rid))
        self.fork(sequence, commit.first_tokens)

    def on_lost(self, sequence: Sequence) -> None:
        log.warning("request %s could not pull its KV", sequence.rid)
        self.end(sequence.rid, Cause.HANDOFF_FAILED)
