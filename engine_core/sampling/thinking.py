"""Follows a reasoning model in and out of its thinking."""

from engine_core.sampling.vocabulary import Vocabulary

TAGS = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel>", "<channel|>"),
]
LABELS = {"<|channel>": "thought"}  # This word follows its opener.


def opens_thinking(prompt: str, opener: str) -> bool:
    """A prompt opens a block only with its very end, so that a marker in a user's text does not."""
    return prompt.rstrip().removesuffix(LABELS.get(opener, "")).endswith(opener)


class Thinking:
    def __init__(self, start_token: int, end_token: int, inside: bool) -> None:
        self._start_token = start_token
        self.end_token = end_token
        self.inside = inside
        self.spent = 0  # This counts the tokens generated between the markers, over all blocks.

    def consume(self, token: int) -> None:
        if token == self.end_token:
            self.inside = False
        elif self.inside:
            self.spent += 1
        elif token == self._start_token:
            self.inside = True


def start_thinking(vocabulary: Vocabulary, prompt_tail: list[int]) -> Thinking | None:
    """Returns the state of thinking after the prompt, or None for a model with no such tokens."""
    special_ids = vocabulary.special_ids
    for start, end in TAGS:
        if start in special_ids and end in special_ids:
            known = [token for token in prompt_tail if 0 <= token < vocabulary.size]
            inside = opens_thinking(vocabulary.tokenizer.decode_str(known), start)
            return Thinking(special_ids[start], special_ids[end], inside)
    return None
