"""Fleets on one machine, for `segue up`, `segue drill`, tests and benchmarks."""
