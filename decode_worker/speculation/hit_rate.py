"""Estimates how often one kind of draft token has been accepted lately."""

PRIOR_WEIGHT = 4.0  # the prior counts as this many trials
MEMORY = 0.97  # the weight that a trial keeps with each later token


class HitRate:
    """chance = (hits + PRIOR_WEIGHT * prior) / (trials + PRIOR_WEIGHT). Both counts decay."""

    __slots__ = ("_hits", "_prior", "_trials")

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._hits = self._trials = 0.0

    @property
    def chance(self) -> float:
        return (self._hits + PRIOR_WEIGHT * self._prior) / (self._trials + PRIOR_WEIGHT)

    def record(self, hits: int, trials: int, tokens: int) -> None:
        kept = MEMORY**tokens
        self._hits = kept * self._hits + hits
        self._trials = kept * self._trials + trials
