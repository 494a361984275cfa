"""What a transport is."""

from typing import Protocol


class Pool(Protocol):
    """Pages as bytes. The page after the last holds the probe."""

    pages: int
    page_bytes: int
    memory: memoryview
    fd: int | None


class Reader(Protocol):
    def read(self, sources: list[int], targets: list[memoryview]) -> None:
        """Fills each target with a page of the peer, or raises `OSError`.

        It blocks, and writes nothing once it has returned or raised.
        """

    def close(self) -> None: ...


class Transport(Protocol):
    door: str | None  # where a peer finds this rank's pool, if it can at all

    def connect(self, door: str) -> Reader: ...

    def close(self) -> None: ...


def page_view(pool: Pool, page: int) -> memoryview:
    return pool.memory[page * pool.page_bytes : (page + 1) * pool.page_bytes]
