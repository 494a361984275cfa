"""Index arithmetic that attention metadata and sampling share."""

import numpy as np
from numpy.typing import NDArray


def expand(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For counts of [2, 1], returns the owners [0, 0, 1] and the indices [0, 1, 0]."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
