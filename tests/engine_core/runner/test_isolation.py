from engine_core.batch import Batch, Span, SpanResult
from engine_core.runner.isolation import run_isolated
from tests.support.sequences import make_sequence
from wire_protocol.outputs import Token


class TouchyRunner:
    def run(self, batch):
        if any(span.sequence.tokens == [13] for span in batch.spans):
            raise ValueError("a prompt that must not reach the client")
        return [SpanResult([Token(span.sequence.tokens[0])]) for span in batch.spans]


def test_a_request_that_breaks_a_step_fails_alone():
    batch = Batch([Span(make_sequence([token]), 0, 1, 1) for token in (1, 13, 2)])
    first, broken, last = run_isolated(TouchyRunner(), batch)
    assert (first.drawn, last.drawn) == ([Token(1)], [Token(2)])
    assert broken.error.status == 500 and "prompt" not in broken.error.message
