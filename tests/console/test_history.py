"""The plots and the moves, from the totals that workers give."""

import math

import pytest

from segue.console.history import PLOTTED_S, History
from segue_schemas.activity import Activity, Durations, Move
from segue_schemas.calls import WorkerStatus
from segue_schemas.records import FORMAT, WorkerInfo


def status(name, tokens=0, *, moves=(), first_token=None, loaded_at=0.0):
    info = WorkerInfo(FORMAT, name, "smol", "r", "sim", "both", 8, loaded_at=loaded_at)
    return WorkerStatus(info, "ready", 1, activity=Activity(tokens, first_token or Durations(), Durations(), [*moves]))


def test_the_rate_has_no_spike_when_the_console_starts_or_workers_come_and_go():
    history, silent = History(), WorkerStatus(status("a").info, "silent")
    history.add(100, [status("a", 50_000), status("b", 9000)])
    history.add(101, [status("a", 50_100), status("b", 9050)])
    history.add(102, [silent, status("new", 30, loaded_at=101.5)])
    history.add(103, [status("a", 50_300), status("new", 70, loaded_at=101.5)])
    history.add(160, [status("a", 90_000)])
    assert [each.tokens_per_s for each in history.points] == [None, 150, (150 + 30) / 2, 106.7, None]


def test_latency_is_that_of_the_last_seconds_over_all_workers():
    def durations(quick, slow, total_s):
        return Durations({0.1: quick, 1.0: slow, math.inf: 0}, total_s)

    history = History()
    history.add(100, [status("a", first_token=durations(0, 500, 400)), status("b", first_token=durations(0, 0, 0))])
    later = [status("a", first_token=durations(90, 500, 404.5)), status("b", first_token=durations(0, 10, 5.5))]
    history.add(101, later)
    assert history.points[-1][2:4] == pytest.approx((0.1, 0.55))
    history.add(107, later)
    assert history.points[-1][2:4] == (None, None)


def test_a_move_counts_once_whether_it_is_announced_or_asked_for():
    history, moves = History(), [Move(n, f"r{n}", "a", "drain", 100, 0.1) for n in (1, 2, 3)]
    history.hear("short-lived", moves[0])
    history.hear("b", moves[0])
    history.hear("b", moves[2])
    history.add(101, [status("b", moves=moves)])
    history.hear("b", moves[2])
    assert {each.target: each.ids for each in history.waves()} == {"short-lived": ["r1"], "b": ["r1", "r2", "r3"]}


def test_moves_are_grouped_and_routine_ones_do_not_push_out_a_crash():
    history = History()
    history.add(100, [status("b", moves=[Move(n, f"r{n}", "a", "crash", 99 + n / 100, n / 100) for n in range(1, 65)])])
    assert history.last_move("b") == 64
    assert [(each.worker, each.state) for each in history.tracks(100)] == [("a", "gone"), ("b", "ready")]
    for at in range(101, 1000):
        history.add(at, [status(f"w{at}", moves=[Move(1, "r", "p", "prefilled", at, None)])])
    *routine, crash = history.waves()
    assert (crash.source, crash.target, crash.streams, crash.longest_pause_s) == ("a", "b", 64, 0.64)
    assert (len(routine), len(history.points), history.last_move("b")) == (20, PLOTTED_S + 1, 0)
