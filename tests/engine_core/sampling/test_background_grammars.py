import threading

from engine_core.sampling import processors
from engine_core.sampling.background_grammars import BackgroundGrammars
from tests.support.sampling import make_sequence, real_vocabulary


def test_choices_share_their_bad_words():
    fields = {"custom_logit_processor": "bad_words", "custom_params": {"words": ["shared"]}}
    grammar_states, choices = (
        BackgroundGrammars(real_vocabulary()),
        [make_sequence(**fields) for _ in "abc"],
    )
    grammar_states.prepare(choices)
    assert len({grammar_states.current(choice).processor for choice in choices}) == 1


def test_slow_choices_let_others_pass_and_are_not_built_once_dropped(monkeypatch):
    entered, release, builds = threading.Event(), threading.Event(), []

    def slow(params, vocabulary):
        builds.append(params)
        entered.set()
        release.wait()

    monkeypatch.setitem(processors._BUILT_IN, "slow", slow)
    grammar_states = BackgroundGrammars(real_vocabulary())
    choices = [make_sequence(custom_logit_processor="slow") for _ in range(16)]
    waits = grammar_states.prepare(choices)
    entered.wait()
    assert grammar_states.current(make_sequence(regex="a")).bitmask
    for choice in choices:
        choice.dropped = True
    release.set()
    assert all(future.exception() for future in waits.values())
    assert len(builds) == 1
