"""Runs outside programs, and keeps those that have to be fetched in one folder."""

import os
import shutil
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "segue/cluster"
_STARTED = time.monotonic()


class Failed(Exception):
    """A program, or a check of what it did."""


def say(text):
    print(f"{time.strftime('%M:%S', time.gmtime(time.monotonic() - _STARTED))}  {text}", flush=True)


def run(*command, stdin="", timeout_s=900):
    """Returns what the program printed. `stdin` is a text or an open file."""
    source = {"input": stdin} if isinstance(stdin, str) else {"stdin": stdin}
    line = [str(word) for word in command]
    done = subprocess.run(line, capture_output=True, text=True, timeout=timeout_s, **source)
    if done.returncode:
        raise Failed(f"{' '.join(line)[:400]} exited with {done.returncode}:\n{(done.stdout + done.stderr)[-4000:]}")
    return done.stdout


def until(condition, what, timeout_s=300):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise Failed(f"waited {timeout_s} s for {what}")
        time.sleep(2)  # Each look runs kubectl, which takes CPU from the pods.
    return result


def debian(name, suite, packages):
    """Returns a folder that holds a minimal Debian with these packages."""
    include = "--include=" + ",".join(packages)
    return _fetched(name, f"{suite} {include}", "debootstrap", "--variant=minbase", include, suite, CACHE / name)


def conda_forge(packages):
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), "micromamba")
    options = ("--yes", "--quiet", "--override-channels", "--channel=conda-forge", f"--prefix={CACHE / 'conda'}")
    return _fetched("conda", " ".join(packages), conda, "create", *options, *packages)


def _fetched(name, contents, *command):
    folder, stamp = CACHE / name, CACHE / f"{name}.contents"
    if not (stamp.exists() and stamp.read_text() == contents):
        say(f"fetching {name} into {CACHE}")
        stamp.unlink(missing_ok=True)
        run("rm", "-rf", "--one-file-system", folder)
        run(*command, timeout_s=1800)
        for package in folder.glob("var/cache/apt/archives/*.deb"):
            package.unlink()
        stamp.write_text(contents)
    return folder
