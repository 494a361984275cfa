"""Proposes the tokens that followed an earlier occurrence of a sequence's last tokens."""

from decode_worker.speculation.hit_rate import HitRate

LONGEST_MATCH = 32  # in tokens; a longer match is no better evidence
EVEN_MATCH = 4  # a match of n tokens starts with a hit rate of n / (n + EVEN_MATCH)
REPLAYED_TOKENS = 32  # the most that are scored of those that came since the last proposal


class PromptLookup:
    """Scores its own proposal at every token, so it learns its hit rate without being used."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that `str.rfind` does the searching
        self._source = 0  # the end of an earlier run that equals the last `_matched` tokens
        self._matched = 0
        lengths = range(LONGEST_MATCH.bit_length() + 1)
        self._rates = [HitRate(_prior(3 * 2**bits / 4)) for bits in lengths]

    def propose(self, tokens: list[int], count: int) -> tuple[list[int], list[float]]:
        """Returns up to `count` tokens, and the chance of each if those before it are right."""
        self._catch_up(tokens)
        if not self._matched:
            return [], []
        run = tokens[self._source : self._source + count]
        draft = (run * count)[:count]  # a run that reaches the end is a loop
        return draft, [self._rate(self._matched + ahead).chance for ahead in range(count)]

    def _rate(self, matched: int) -> HitRate:
        return self._rates[min(matched, LONGEST_MATCH).bit_length()]

    def _catch_up(self, tokens: list[int]) -> None:
        skipped = len(tokens) - REPLAYED_TOKENS if self._text else len(tokens) - 1
        if skipped > len(self._text):
            self._text += "".join(map(chr, tokens[len(self._text) : skipped]))
            self._matched = 0
        for token in tokens[len(self._text) :]:
            self._text += chr(token)
            hit = self._matched > 0 and tokens[self._source] == token
            self._rate(self._matched).record(hit, trials=1, tokens=1)
            if hit:
                self._source, self._matched = self._source + 1, self._matched + 1
            else:
                self._search()

    def _search(self) -> None:
        """Finds the longest run that equals the last tokens, and of those the latest."""
        text, end, self._matched = self._text, len(self._text) - 1, 0
        while self._matched < LONGEST_MATCH:
            wanted = text[-self._matched - 1 :]
            if (start := text.rfind(wanted, 0, end)) < 0:
                return
            self._matched = len(wanted)
            self._source = end = start + len(wanted)


def _prior(matched: float) -> float:
    return matched / (matched + EVEN_MATCH)
