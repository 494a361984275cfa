from wire_protocol.request import Address, Peer
from worker_host.core_lending import CoreLending


def peer(name, lending):
    return Peer(name, Address("", 0), "", (), 0, b"", lending.own, lending.flag_path)


def neighbours(*cores):
    ranks = {str(index): CoreLending(str(index), own) for index, own in enumerate(cores)}
    for name, rank in ranks.items():
        for other in ranks.keys() - {name}:
            rank.meet(peer(other, ranks[other]))
    return ranks.values()


def test_idle_cores_are_dealt_among_busy_ranks_and_come_back():
    first, second, third = neighbours((0,), (1,), (2, 3))
    first.set_busy(True)
    assert first.cores_for_step() == (0, 1, 2, 3)
    second.set_busy(True)
    assert (first.cores_for_step(), second.cores_for_step()) == ((0, 2), (1, 3))
    third.set_busy(True)
    assert (first.cores_for_step(), third.cores_for_step()) == ((0,), (2, 3))


def test_a_core_that_a_busy_rank_shares_is_not_lent():
    first, busy, _ = neighbours((0,), (1,), (1,))
    busy.set_busy(True)
    assert first.cores_for_step() == (0,)


def test_a_flag_that_is_not_the_peers_own_is_ignored():
    rank, local = CoreLending("a", (0,)), CoreLending("b", (1,))
    rank.meet(peer("on another host", local))
    assert rank.cores_for_step() == (0,)
