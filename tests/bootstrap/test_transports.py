import mmap
import os
import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from bootstrap.transports import tcp
from bootstrap.transports.contract import page_view
from bootstrap.transports.links import Links
from wire_protocol.request import Address, Peer

PAGES, PAGE_BYTES = 12, 200_000


@pytest.fixture
def make_side():
    made = []

    def make(choice="auto", secret=b"secret", fingerprint="model"):
        fd = os.memfd_create("pool")
        os.ftruncate(fd, (PAGES + 1) * PAGE_BYTES)
        memory = memoryview(mmap.mmap(fd, 0))
        memory[:] = random.Random(len(made)).randbytes(len(memory))
        pool = SimpleNamespace(pages=PAGES, page_bytes=PAGE_BYTES, memory=memory, fd=fd)
        links = Links(pool, fingerprint, "127.0.0.1", secret, choice)
        address = Address("127.0.0.1", 0)
        peer = Peer(str(len(made)), address, fingerprint, links.doors, PAGES, links.probe_digest)
        made.append(SimpleNamespace(pool=pool, links=links, peer=peer))
        return made[-1]

    yield make
    for side in made:
        side.links.close()
        os.close(side.pool.fd)


@pytest.mark.parametrize(("choice", "used"), [("auto", "shm"), ("tcp", "tcp")])
def test_only_the_named_pages_move(make_side, choice, used):
    source, reader = make_side(choice), make_side(choice)
    expected = [bytes(page_view(reader.pool, page)) for page in range(PAGES)]
    for theirs, ours in [(9, 0), (2, 11), (3, 5)]:
        expected[ours] = bytes(page_view(source.pool, theirs))
    assert reader.links.copy(source.peer, [9, 2, 3], [0, 11, 5]) == used
    assert [bytes(page_view(reader.pool, page)) for page in range(PAGES)] == expected
    assert reader.links.copy(source.peer, [PAGES + 1], [0]) is None


def test_shared_memory_is_not_trusted_when_the_path_names_another_pool(make_side):
    source, reader = make_side(), make_side()
    elsewhere = replace(source.peer, doors=(reader.peer.doors[0], source.peer.doors[1]))
    assert reader.links.probe(elsewhere).transport == "tcp"


def test_a_peer_needs_the_same_model_and_the_same_secret(make_side):
    source = make_side("tcp")
    assert "differs" in make_side(fingerprint="other").links.probe(source.peer).problem
    assert "secret" in make_side(secret=b"wrong").links.probe(source.peer).problem


@pytest.mark.parametrize(("flips", "outcome"), [(1, "tcp"), (99, None)])
def test_a_flipped_bit_is_retried_and_never_accepted(make_side, monkeypatch, flips, outcome):
    source, reader = make_side("tcp"), make_side("tcp")
    assert reader.links.probe(source.peer).transport == "tcp"
    receive, left = tcp._receive_into, iter(range(flips))

    def noisy(link, target):
        receive(link, target)
        if target.obj is reader.pool.memory.obj and next(left, None) is not None:
            target[77] ^= 1

    monkeypatch.setattr(tcp, "_receive_into", noisy)
    assert reader.links.copy(source.peer, [4], [1]) == outcome
    assert (page_view(reader.pool, 1) == page_view(source.pool, 4)) == bool(outcome)
