"""The interface that every transport implements."""

from typing import Protocol


class Reader(Protocol):
    def read(self, sources: list[int], targets: list[int], size: int) -> None:
        """Copies `size` bytes from each offset in the peer's pool to each in ours.

        It blocks, and writes nothing once it has returned or raised `OSError`.
        """

    def close(self) -> None: ...


class Transport(Protocol):
    """Exposes one shard's pool to peers. The constructor raises `OSError` if it cannot work."""

    endpoint: str  # where a peer finds this shard's pool

    def connect(self, endpoint: str) -> Reader: ...

    def close(self) -> None: ...


def check_inside(sources: list[int], size: int, pool_bytes: int) -> None:
    if not all(0 <= source <= pool_bytes - size for source in sources):
        raise OSError("no such page in the peer's pool")
