"""Shares of the room for finished results."""

from segue_fleet.expiry.ledger import Holder, Ledger, Result

KIB = 1024


def test_a_tenant_gains_no_room_by_having_many_callers():
    ledger, alone = Ledger(), Holder("a", "one")
    many = [Holder("b", str(index)) for index in range(10)]
    ledger.add(alone, Result(1, 45 * KIB))
    for index, holder in enumerate(many):
        ledger.add(holder, Result(2 + index, (6 + index) * KIB))
    assert ledger.above_share(100 * KIB) == many[::-1]


def test_results_come_oldest_first_and_expired_ones_stop_counting():
    ledger, holder = Ledger(), Holder("", "")
    for sequence in range(1, 11):
        ledger.add(holder, Result(sequence, KIB))
    assert [ledger.forget_before(5, 3), ledger.forget_before(5, 3)] == [False, True]
    ledger.remove(holder, 7)
    assert ledger.oldest(holder, 5, 2) == [Result(6, KIB), Result(8, KIB)]
    assert (ledger.count, ledger.above_share(5 * KIB), ledger.above_share(5 * KIB - 1)) == (5, [], [holder])
