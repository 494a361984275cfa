"""How often one kind of guess has been right lately."""

PRIOR_WEIGHT = 4.0  # in guesses
MEMORY = 0.97  # the weight that a guess keeps with each later token


class HitRate:
    """It starts at `prior`, and drifts back there while no guess is made."""

    __slots__ = ("_guesses", "_hits", "_prior")

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._hits = self._guesses = 0.0

    @property
    def chance(self) -> float:
        return (self._hits + PRIOR_WEIGHT * self._prior) / (self._guesses + PRIOR_WEIGHT)

    def record(self, hits: int, guesses: int, tokens: int) -> None:
        kept = MEMORY**tokens
        self._hits = kept * self._hits + hits
        self._guesses = kept * self._guesses + guesses
