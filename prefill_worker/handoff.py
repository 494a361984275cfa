"""The source's half of a handoff: offers a prompt's KV, and ends the request once that is taken."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from bootstrap.source import Source
from engine_core.batch import Sequence
from wire_protocol.dispatch import Leg
from wire_protocol.outputs import AnyEvent, Cause, Finish, HandoffReport, PromptReport, TokenReport
from wire_protocol.rooms import AskCommit


@dataclass
class PrefillHandoffs:
    source: Source
    report: Callable[[AnyEvent], None]
    # This drops a request from the rank. With a cause, the router continues it elsewhere.
    end: Callable[[str, Cause | None], None]

    def on_prefilled(
        self,
        prompt: Sequence,
        leg: Leg,
        report: PromptReport,
        first_tokens: list[TokenReport],
        now: float,
    ) -> None:
        """Sends the first tokens straight to the router, so that TTFT leaves out the transfer.

        Under another router, decode gives the whole answer, even one that has already ended. That
        router joins both legs' prompt logprobs, so this leg shows none. It ends at the commit.
        """
        if leg.pairing:
            self.report(PromptReport(report.rid, report.cached_tokens))
        else:
            self.report(report)
            for first in first_tokens:
                self.report(first)
        if leg.pairing or not all(first.finish for first in first_tokens):
            self.source.finish(prompt, report, first_tokens, now)
        else:
            self.end(prompt.rid, None)

    def on_ask_commit(self, message: AskCommit, now: float) -> None:
        if not (commit := self.source.on_ask_commit(message, now)):
            return
        if commit.pairing:
            self.report(HandoffReport(commit.prompt.rid, None, 0, commit.waited_ms))
            for first in commit.first_tokens:
                self.report(replace(first, finish=first.finish or Finish.LENGTH))
        self.end(commit.prompt.rid, None)

    def revoke_youngest(self) -> bool:
        """Frees the pages of the newest offer that waits to be pulled, if there is one."""
        if offers := self.source.finished:
            self.end(offers[-1].rid, Cause.REVOKED)
        return bool(offers)

    def tick(self, now: float) -> None:
        for prompt in self.source.unclaimed(now):
            self.end(prompt.rid, Cause.HANDOFF_FAILED)
        self.source.tick()
