import random

from decode_worker.speculation.prompt_lookup import LONGEST_MATCH, PromptLookup


def longest_match(tokens):
    """The longest suffix that also ends earlier, by brute force, and the tokens that follow it."""
    for length in range(min(len(tokens) - 1, LONGEST_MATCH), 0, -1):
        ends = [e for e in range(length, len(tokens)) if tokens[e - length : e] == tokens[-length:]]
        if ends:
            return {tokens[end] for end in ends}
    return set()


def test_a_guess_follows_a_longest_match():
    rng = random.Random(0)
    for _ in range(60):
        # Among them a surrogate's code, and ids wider than two bytes.
        alphabet = rng.sample([0, 1, 255, 256, 0xD800, 65_536, 200_000], rng.randint(1, 4))
        lookup, tokens = PromptLookup(), rng.choices(alphabet, k=rng.randint(1, 30))
        for _ in range(25):
            draft, chances = lookup.propose(tokens, 3)
            followers = longest_match(tokens)
            assert len(draft) == len(chances) == (3 if followers else 0)
            assert not followers or draft[0] in followers
            tokens += rng.choices(alphabet, k=rng.choice([1, 1, 1, 2, 50]))


def test_a_loop_is_draft_past_its_end():
    assert PromptLookup().propose([7, 1, 2, 1, 2], 5)[0] == [1, 2, 1, 2, 1]


def chance_after(tokens):
    lookup = PromptLookup()
    for end in range(1, len(tokens) + 1):
        chances = lookup.propose(tokens[:end], 1)[1]
    return chances[0]


def test_it_learns_whether_short_matches_go_on():
    misleading = [token for n in range(10, 60) for token in (1, n)]
    assert chance_after([*misleading, 1]) < 0.05
    dependable = [token for n in range(10, 60) for token in (n, 1, 2)]
    assert chance_after([*dependable, 9, 1]) > 0.8
