"""Starts routers and light workers by forking a process that has made their imports and read the default model.

Each is a process of its own all the same, and runs the real command line. Whatever needs a real engine or
another build is started afresh.
"""

import multiprocessing
import os
import sys

from segue.local.fleet import LocalFleet
from segue.local.process import Process, die_with_parent

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preloaded", __name__])
_PLAIN_ENVIRONMENT = dict(os.environ)
_READ_AT_IMPORT = ("HF_", "TRANSFORMERS_OFFLINE")


class ForkingFleet(LocalFleet):
    forking = True

    def start_segue(self, name, command, port, log):
        changed = {key for key, value in self.env.items() if value != _PLAIN_ENVIRONMENT.get(key)}
        ordinary = command[1:3] == ["-m", "segue"] and not any(key.startswith(_READ_AT_IMPORT) for key in changed)
        simulated = self.env.get("SEGUE_ENGINE") == "sim" and "--engine" not in command
        light = simulated or command[3:4] == ["router"] or "STANDIN_STEP_MS" in self.env
        return (_Forked if self.forking and ordinary and light else Process)(name, command, port, log, self.env)


class _Forked(Process):
    def start(self):
        self.log.touch()
        self._child = _Child(target=_run, args=(self.command[3:], dict(self._env), self.log))
        self._child.start()


class _Child(_CONTEXT.Process):
    """With as much of `Popen` as `Process` uses."""

    def poll(self):
        return self.exitcode

    def wait(self):
        self.kill()  # It may not have made its process group yet.
        self.join()

    def send_signal(self, number):
        if self.exitcode is None:
            os.kill(self.pid, number)


def _run(arguments, env, log):
    from segue.cli import main

    os.setsid()
    die_with_parent()
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    if "STANDIN_STEP_MS" in env:
        del sys.modules["torch"]  # The stand-in imports it for a grammar.
    with log.open("ab") as output:
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    main(arguments, prog_name="segue")
