"""Builds the images from their Dockerfiles, on Debian bases that need no registry."""

import os
import shutil
import sys
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from segue.local.nats_binary import find_nats_server
from tests.cluster.programs import CACHE, ROOT, Failed, debian, run, say

RELEASE = "af5cdb8"
_SUITES = {(3, 11): "bookworm", (3, 13): "trixie"}
_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


class Image(NamedTuple):
    name: str
    id: str

    @property
    def tag(self):
        """It changes with the content, so that pods never run an earlier build."""
        return f"{self.name}:{self.id[:12]}"

    def archive(self, reference):
        """Returns a file that gives the image this name. It is kept until the image changes."""
        file, stamp = CACHE / f"{self.name}.tar", CACHE / f"{self.name}.tar.contents"
        if not (stamp.exists() and stamp.read_text() == self.id + reference):
            file.unlink(missing_ok=True)
            buildah("push", self.id, f"docker-archive:{file}:{reference}")
            stamp.write_text(self.id + reference)
        return file


def buildah(*arguments):
    store = ("--root", CACHE / "store", "--runroot", CACHE / "store-run", "--storage-driver=overlay")
    return run("buildah", *store, *arguments, timeout_s=3600).strip()


@cache
def router():
    return _build("segue-router", ROOT, "docker/router.Dockerfile", _python("trixie"))


@cache
def released_router():
    name = f"segue-router-{RELEASE}"
    return _built(name) or _build(name, released_source(), "docker/router.Dockerfile", _python("trixie"))


@cache
def worker():
    """PyPI's torch brings gigabytes of CUDA libraries. So the image takes the build that pip would install on this
    machine, with the Python that it is made for, unless TORCH_INDEX_URL names an index."""
    recipe = ("segue-worker-transformers", ROOT, "docker/worker-transformers.Dockerfile")
    if (index := os.environ.get("TORCH_INDEX_URL")) or sys.version_info[:2] not in _SUITES:
        return _build(*recipe, _python("trixie"), f"--build-arg=TORCH_INDEX_URL={index or ''}")
    pinned = ("--constraint", ROOT / "constraints.txt")
    run(sys.executable, "-m", "pip", "download", "--no-deps", *pinned, "--dest", CACHE / "wheels", "torch")
    return _build(*recipe, _python(_SUITES[sys.version_info[:2]]))


@cache
def nats():
    """The nats-server of the other tests, in place of its makers' image."""
    shutil.copy2(find_nats_server(cluster=True), folder := _context("nats", "COPY nats-server /usr/bin/"))
    return _build("nats", folder, "Dockerfile", _python("trixie"))


@cache
def pause():
    folder = _context("pause", 'USER 65535\nENTRYPOINT ["sleep", "infinity"]')
    return _built("pause") or _build("pause", folder, "Dockerfile", _python("trixie"))


def released_source():
    folder = CACHE / RELEASE
    if not folder.exists():
        run("git", "-C", ROOT, "archive", f"--prefix={RELEASE}/", "--output", archive := CACHE / "source.tar", RELEASE)
        run("tar", "--extract", "--file", archive, "--directory", CACHE)
        archive.unlink()
    return folder


@cache
def _python(suite):
    """Returns an image that stands in for `python:slim`."""
    name = f"localhost/python:{suite}"
    if name not in buildah("images", "--format={{.Name}}:{{.Tag}}").split():
        folder = debian(f"python-{suite}", suite, ("python3-venv", "python-is-python3", "ca-certificates"))
        container = buildah("from", "scratch")
        buildah("add", container, folder, "/")
        buildah("config", "--env=PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", container)
        buildah("commit", "--rm", container, name)
    return name


def _context(name, steps):
    (folder := CACHE / "contexts" / name).mkdir(parents=True, exist_ok=True)
    (folder / "Dockerfile").write_text(f"ARG BASE\nFROM ${{BASE}}\n{steps}\n")
    return folder


def _build(name, context, dockerfile, base, *options):
    say(f"building {name}")
    (wheels := CACHE / "wheels").mkdir(exist_ok=True)
    # During the build, pip trusts what this machine trusts, as a mirror may need.
    (settings := CACHE / f"{name}.pip.conf").write_text("[global]\ncert = /run/trusted.crt\nfind-links = /run/wheels\n")
    mounts = {settings: "/etc/pip.conf", _CERTIFICATES: "/run/trusted.crt", wheels: "/run/wheels"}
    options += tuple(f"--volume={source}:{target}:ro" for source, target in mounts.items())
    options += ("--isolation=chroot", "--pull=never", "--layers", f"--build-arg=BASE={base}", f"--tag={name}")
    buildah("build", *options, "--file", context / dockerfile, context)
    return _built(name)


def _built(name):
    """Returns the last image of that name, if there is one."""
    with suppress(Failed):
        return Image(name, buildah("images", "--quiet", "--no-trunc", f"localhost/{name}").removeprefix("sha256:"))
