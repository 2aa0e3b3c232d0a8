"""Segue with one rule taken away: a function of `rules`, a row of a machine's table, or a guarantee of a store."""

import asyncio

from msgspec.structs import replace

from segue_fleet.broker import Broker
from segue_fleet.ownership import acquire, own, rules, steer
from segue_fleet.ownership import effects as fx
from segue_fleet.ownership import events as e
from segue_fleet.ownership.acquire import Acquire
from segue_fleet.ownership.goals import Refile
from segue_fleet.ownership.own import Own
from segue_fleet.ownership.rules import Step
from segue_fleet.ownership.steer import Steer
from segue_fleet.stores.claims import Claims
from segue_fleet.stores.journals import Journals
from segue_fleet.stores.queue import Queue
from segue_worker.caches.transfers import Transfers
from segue_worker.engines.sim import SimEngine
from segue_worker.tokens.journal import JournalWriter


def rule(name, substitute, owner=rules):
    """The substitute gets the real function first."""

    def apply(monkeypatch):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: substitute(real, *arguments))

    return apply


def row(kind, phase, event, change):
    """`change(machine, effects)` gives other effects for this row."""

    def apply(monkeypatch):
        real = kind.table[phase, event]
        changed = real._replace(action=lambda machine, told: list(change(machine, real.action(machine, told))))
        monkeypatch.setitem(kind.table, (phase, event), changed)

    return apply


def deaf_to_revokes(monkeypatch):
    real = Acquire.table[None, e.Signal]
    deaf = real._replace(action=lambda machine, told: [] if isinstance(told, e.Revoked) else real.action(machine, told))
    monkeypatch.setitem(Acquire.table, (None, e.Signal), deaf)


def decision(old, new):
    return rule("decide", lambda real, *arguments: new if (step := real(*arguments)) is old else step)


def announce_first(machine, effects):
    write = effects[0]
    return (fx.Announce(write.claim), *effects) if isinstance(write, fx.WriteClaim) and write.claim.ending else effects


def acknowledge_first(machine, effects):
    return (fx.Ack(machine.ack), *effects) if isinstance(effects[0], fx.Enqueue) else effects


def remove_first(machine, effects):
    refiles = isinstance(machine.goal, Refile)
    return (steer.Remove(machine.goal.work.delivery.sequence), *effects) if refiles else effects


def drop_later_hand_offs(real, work, stored, *rest):
    later = stored and stored.state == "running" and work.delivery.sequence != stored.message
    step = real(work, stored, *rest)
    return Step.DISCARD if later and step in (Step.TAKE_OVER, Step.ASK_OWNER) else step


async def commit_after_publishing(real, writer):
    staged = dict(writer._staged)
    writer.publish()
    writer._staged = staged
    await real(writer)
    staged.clear()


async def acknowledge_blindly(real, queue, ack):
    queue.ack(ack)


def one_clock(real, broker, bus, subjects, options, now, clock):
    real(broker, bus, subjects, options, now, now)


MUTANTS = {
    "frames go out before the commit": rule("commit", commit_after_publishing, JournalWriter),
    "appends have no fence": rule("append", lambda real, *arguments: real(*arguments[:-1], None), Journals),
    "1: the ending goes out before the claim is finished": row(Own, own.Phase.WRITING, own.Progress, announce_first),
    "1: an owner is evicted without a revoke": rule("revokes_for", lambda *_: []),
    "2: a finished claim's ending is not sent again": decision(Step.REPEAT_ENDING, Step.DISCARD),
    "3: a revoked owner acknowledges": row(
        Own,
        own.Phase.READING,
        e.Found,
        lambda _, effects: (fx.Ack(each.ack) if isinstance(each, fx.Nak) else each for each in effects),
    ),
    "3: the old message goes before the hand-off is stored": row(
        Own, own.Phase.WRITING, own.Progress, acknowledge_first
    ),
    "4: a duplicate does not join": decision(Step.JOIN, Step.DISCARD),
    "4: a later hand-off is dropped, not adopted": rule("decide", drop_later_hand_offs),
    "6: a hand-off's prefix is taken for output": rule(
        "prefix_of", lambda real, work, claim: getattr(work.envelope.hand_off, "prefix", real(work, claim))
    ),
    "7: a failed claim write is retried whoever owns the claim": rule("still_owns", lambda *_: True),
    "7: a failed append is retried without reading the journal": rule("revokes_in", lambda *_: set()),
    "8: a request is registered after its claim is written": deaf_to_revokes,
    "9: the journal is read only to just before the revoke": rule(
        "still_to_read", lambda real, *arguments: (real(*arguments)[0], real(*arguments)[1] - 2)
    ),
    "10: a worker goes on when its last record is gone": rule("revoked_with_the_chain", lambda *_: []),
    "11: a claim resumes from a position that is gone": rule(
        "recovered", lambda real, claim, journal: real(claim, replace(journal, start=1)) or claim
    ),
    "11: trimming ignores the claims' positions": rule("needed_from", lambda _, positions, end: end),
}
PLACING_MUTANTS = {
    "3: a passed message is acknowledged": row(
        Acquire, None, acquire.Passed, lambda machine, effects: (*effects, fx.Ack(machine.ack))
    ),
    "3: a misfiled message goes before its copy is stored": row(Steer, steer.Phase.WRITING, e.Written, remove_first),
    "5: a message whose claim has expired starts afresh": rule(
        "may_begin", lambda _, work, *__: work.envelope.hand_off is None
    ),
    "16: a passed message counts as a first delivery": rule("as_passed", lambda _, delivery: delivery),
}
CACHING_MUTANTS = {
    "an evicted context is computed to be lent": rule("_require_cached", lambda *_: None, SimEngine),
    "a loan that is not collected never expires": rule("_expire", lambda *_: None, Transfers),
}
WAITING_MUTANTS = {
    "13: a message is removed by its sequence alone": rule("is_message_of", lambda *_: True),
    "13: a delivery from before a wipe is acknowledged": rule("ack_if_current", acknowledge_blindly, Queue),
    "14: the claim of a waiting request expires": rule("renew", lambda *_: asyncio.sleep(0), Claims),
    "15: durations go by the time of day": rule("__init__", one_clock, Broker),
}
