"""The outside programs that these tests drive. `.ci/tools` installs them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_INSTALLED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "segue/tools/bin"


def find(name):
    if path := shutil.which(name, path=_INSTALLED) or shutil.which(name):
        return path
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return give_up(f"{name} is missing: run .ci/tools, or put it on PATH")


class Refused(Exception):
    """A program exited with an error. The message is all that it printed."""


def call(name, *arguments, stdin="", kubeconfig=os.devnull):
    """What the program printed. It never sees the developer's own cluster."""
    env = {key: value for key, value in os.environ.items() if not key.startswith(("HELM_", "KUBERNETES_"))}
    env |= {"KUBECONFIG": str(kubeconfig)}
    if kubeconfig != os.devnull:
        env |= {"KUBECACHEDIR": str(kubeconfig.parent / "cache")}
    line = [find(name), *map(str, arguments)]
    result = subprocess.run(line, input=stdin, env=env, capture_output=True, text=True, timeout=120)
    if result.returncode:
        raise Refused(result.stdout + result.stderr)
    return result.stdout


def make_certificate(folder):
    """A self-signed certificate for 127.0.0.1, and its key."""
    certificate, key = folder / "tls.crt", folder / "tls.key"
    subject = ("-subj", "/CN=segue", "-addext", "subjectAltName=IP:127.0.0.1")
    call("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-out", certificate, "-keyout", key)
    return certificate, key
