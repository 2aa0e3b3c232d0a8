"""This build beside the released one. `.ci/released` installs that, and names its Python in SEGUE_TEST_RELEASED."""

import os
from pathlib import Path

import pytest

PYTHON = os.environ.get("SEGUE_TEST_RELEASED")
collect_ignore_glob = [] if PYTHON else ["test_*.py"]


class Build:
    def __init__(self, fleet, *program):
        self._fleet, self._program = fleet, program

    async def worker(self, *arguments):
        return await self._start("worker", *arguments)

    async def router(self, *arguments):
        return await self._start("router", *arguments)

    async def _start(self, *arguments):
        process = self._fleet.launch(*arguments, program=self._program)
        await process.ready()
        return process


@pytest.fixture
def old(fleet):
    return Build(fleet, PYTHON, "-I", "-m", "segue")  # Isolated, or it would import the checkout.


@pytest.fixture
def oldest(fleet):
    """The release of format 1. It only makes stores, and never runs beside this build."""
    return Build(fleet, str(Path(PYTHON).parents[2] / ".venv-format-1/bin/python"), "-I", "-m", "segue")


@pytest.fixture
def new(fleet):
    return Build(fleet)


@pytest.fixture(params=["old to new", "new to old"])
def builds(request, old, new):
    return (old, new) if request.param == "old to new" else (new, old)
