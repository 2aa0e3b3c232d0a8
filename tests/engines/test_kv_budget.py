"""How many jobs an engine asks for, by its KV memory."""

from segue_worker.engines.base import EngineStats, Inputs, Job, Sampling
from segue_worker.engines.kv_budget import KvBudget

CAPACITY = 400_000


def stats_of(budget):
    budget.fill_in(stats := EngineStats())
    return stats


def fill(budget, tokens, held_tokens):
    """Gives it jobs of one size, and starts them, until it asks for no more."""
    jobs = []
    while (wanted := stats_of(budget).job_limit - len(jobs)) > 0:
        for _ in range(wanted):
            jobs.append(job := Job(Inputs([1]), Sampling(1)))
            budget.add(job, tokens)
            budget.start(job)
        budget.sample(held_tokens * len(jobs) / CAPACITY)
    return jobs


def test_short_requests_fill_the_batch_and_long_ones_the_memory():
    budget = KvBudget(1024, 128_000, CAPACITY)
    for tokens, expected in ((100, 1024), (30_000, 13), (128_000, 3)):
        jobs = fill(budget, tokens, tokens)
        assert len(jobs) == stats_of(budget).fitting_jobs == expected
        for job in jobs:
            budget.remove(job)


def test_a_shared_prefix_counts_once():
    assert len(fill(KvBudget(1024, 128_000, CAPACITY), 30_000, 1000)) == 380


def test_jobs_that_wait_for_their_prefill_hold_back_more():
    budget = KvBudget(1024, 1000, CAPACITY)
    for _ in range(stats_of(budget).job_limit):
        budget.add(Job(Inputs([1]), Sampling(1)), 10)
    budget.sample(0.0)
    assert (stats_of(budget).job_limit, stats_of(budget).fitting_jobs) == (32, 1024)


def test_an_engine_that_tells_no_size_is_bounded_by_its_batch():
    stats = stats_of(KvBudget(64, 1000, None))
    assert (stats.max_jobs, stats.job_limit) == (64, None)
