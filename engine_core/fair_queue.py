"""An order in which small jobs go first and large ones do not starve."""

from collections.abc import Iterator

from sortedcontainers import SortedKeyList

from engine_core.batch import Sequence

# A job lets later, smaller ones pass until about this many times its own size has been served.
PATIENCE = 4


class FairQueue:
    """Earliest deadline first within a priority, on a clock that counts the tokens served."""

    def __init__(self) -> None:
        self._served = 0
        self._deadlines: dict[Sequence, tuple[int, int]] = {}
        self._order = SortedKeyList(key=self._deadlines.__getitem__)

    def __len__(self) -> int:
        return len(self._deadlines)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._order)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._deadlines

    def add(self, sequence: Sequence, tokens: int) -> None:
        self._deadlines[sequence] = (sequence.request.priority, self._served + PATIENCE * tokens)
        self._order.add(sequence)

    def discard(self, sequence: Sequence) -> None:
        if sequence in self._deadlines:
            self._order.remove(sequence)
            del self._deadlines[sequence]

    def charge(self, tokens: int) -> None:
        self._served += tokens
