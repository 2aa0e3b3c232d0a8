"""Finds nats-server, or takes it from the system's own packages without needing root."""

import functools
import logging
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from segue_fleet.nats.jetstream import OLDEST_FOR_REPLICAS, version_of
from segue_schemas.errors import SetupError

log = logging.getLogger(__name__)

OLDEST = (2, 9, 10)
OLDEST_TO_SYNC = (2, 10, 0)
SYNC_EACH_WRITE = "sync_interval: always"
_DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_DEBIAN_MIRROR = re.compile(
    r"^(?:deb(?:\s+\[[^]]*\])?|URIs:)\s+(\S+/debian/?|mirror\+file:\S+/debian\.list)(?:\s|$)", re.M
)
_DEBIAN_SUITES = ("sid", "testing", "stable")
"""Newest first. Their packages also run on earlier releases of Debian, whose own are too old for a cluster."""
_INSTALL_S = 600


@functools.cache
def find_nats_server(*, cluster: bool = False, syncing: bool = False) -> Path:
    """Returns the one on PATH if it is recent enough, and otherwise the newest that can be fetched."""
    needed = OLDEST_FOR_REPLICAS if cluster else OLDEST_TO_SYNC if syncing else OLDEST
    cached = _cached("newest")
    from_debian = (functools.partial(_from_debian, suite) for suite in _DEBIAN_SUITES)
    installers: tuple[Callable[[Path], None], ...] = (lambda _: None, *from_debian, _from_apt, _from_homebrew)
    failures = []
    for install in installers:
        try:
            install(cached)
        except (OSError, subprocess.SubprocessError) as error:
            failures.append(f" ({str(getattr(error, 'stderr', None) or error).strip()})")
        for candidate in (shutil.which("nats-server"), cached):
            if candidate and _version(Path(candidate)) >= needed:
                return Path(candidate)
    raise SetupError(
        f"Segue needs nats-server {'.'.join(map(str, needed))} or later on PATH, and could not fetch it"
        f"{''.join(failures[-1:])}. Install it with your package manager (`brew install nats-server`, "
        "`dnf install nats-server`, `pacman -S nats-server`), or from the releases of nats-io/nats-server on GitHub"
    )


def debian_nats_server(suite: str) -> Path | None:
    """Returns the release that a suite of Debian ships, or None on a system that has no Debian mirror."""
    cached = _cached(suite)
    if not cached.exists():
        _from_debian(suite, cached)
    return cached if cached.exists() else None


def _cached(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "segue" / "nats" / name / "nats-server"


def _version(program: Path) -> tuple[int, ...]:
    try:
        return version_of(_call(program, "--version").split()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return ()


def _from_debian(suite: str, target: Path) -> None:
    apt = Path("/etc/apt")
    files = [file for file in (apt / "sources.list", *sorted(apt.glob("sources.list.d/*"))) if file.is_file()]
    mirror = _DEBIAN_MIRROR.search("\n".join(file.read_text(errors="replace") for file in files))
    if mirror and _DEBIAN_KEYRING.exists():
        _unpack(target, f"deb [signed-by={_DEBIAN_KEYRING}] {mirror[1]} {suite} main\n")


def _from_apt(target: Path) -> None:
    if shutil.which("apt-get"):
        _unpack(target, None)


def _from_homebrew(_: Path) -> None:
    if shutil.which("brew"):
        log.info("installing nats-server with Homebrew")
        _call("brew", "install", "nats-server")


def _unpack(target: Path, sources: str | None) -> None:
    """Has apt work in a private folder, which needs no root and leaves the system as it was."""
    log.info("fetching nats-server from the system's package mirror into %s", target.parent)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as name:
        folder = Path(name)
        (folder / "lists/partial").mkdir(parents=True)
        settings = [f"-oDir::State::lists={folder}/lists", f"-oDir::Cache={folder}", "-oDebug::NoLocking=1"]
        if sources:
            (folder / "sources.list").write_text(sources)
            settings += [f"-oDir::Etc::sourcelist={folder}/sources.list", "-oDir::Etc::sourceparts=-"]
            # The system's own pins and installed packages must not decide which version apt takes.
            settings += ["-oDir::State::status=/dev/null", "-oAPT::Default-Release="]
            settings += ["-oDir::Etc::preferences=/dev/null", "-oDir::Etc::preferencesparts=-"]
        _call("apt-get", *settings, "update")
        _call("apt-get", *settings, "download", "nats-server", cwd=folder)
        _call("dpkg", "-x", *folder.glob("*.deb"), folder / "root")
        for program in folder.glob("root/usr/*bin/nats-server"):
            if _version(program) > _version(target):  # One that cannot run on this system has no version.
                program.replace(target)


def _call(*command: str | Path, cwd: Path | None = None) -> str:
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True, timeout=_INSTALL_S).stdout
