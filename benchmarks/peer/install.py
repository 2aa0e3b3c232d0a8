"""Installs the peer into an environment of its own, as its pinned libraries differ from Segue's."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

from segue_schemas.errors import SetupError

_REQUIREMENTS = Path(__file__).with_name("requirements.txt")
_INSTALL_S = 1200


def peer_version() -> str:
    pins = dict(line.split("==") for line in _REQUIREMENTS.read_text().splitlines() if "==" in line)
    return pins["ai-dynamo"]


def install_peer() -> Path:
    """The interpreter of an environment that holds the peer."""
    if sys.platform != "linux":
        raise SetupError("Dynamo runs only on Linux. Leave it out with --no-peer")
    digest = hashlib.sha256(_REQUIREMENTS.read_bytes() + sys.version.encode()).hexdigest()[:12]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "segue" / f"dynamo-{digest}"
    python, stamp = folder / "bin" / "python", folder / "installed"
    if stamp.exists() and python.exists():
        return python
    print(f"Installing Dynamo {peer_version()} into {folder}", file=sys.stderr)
    try:
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        command = [str(python), "-m", "pip", "install", "-qq", "--no-deps", "--requirement", str(_REQUIREMENTS)]
        subprocess.run(command, check=True, stdout=sys.stderr, timeout=_INSTALL_S)
    except (OSError, subprocess.SubprocessError) as error:
        raise SetupError(f"could not install Dynamo: {error}. Leave it out with --no-peer") from error
    stamp.touch()
    return python
