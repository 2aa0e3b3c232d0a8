"""Where NATS is, and how to log in. URLs and files are read as NATS's own command line reads them."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from segue_schemas.errors import SetupError

DEFAULT_URL = "nats://127.0.0.1:4222"

_PORTS = {"nats": 4222, "tls": 4222, "ws": 80, "wss": 443}
_JWT = re.compile(r"^\s*(eyJ[\w-]+\.[\w-]+\.[\w-]+)\s*$", re.MULTILINE)
_SEED = re.compile(r"^\s*(SU[A-Z2-7]{56})\s*$", re.MULTILINE)
_TOKENS = re.compile(r"[^\s.*>]+(\.[^\s.*>]+)*")


class Server(NamedTuple):
    scheme: str
    address: str
    """A host and a port, and for a WebSocket perhaps a path."""
    user: str | None = None
    """A token, if there is no password."""
    password: str | None = None

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}"


@dataclass(frozen=True)
class NatsOptions:
    urls: str = DEFAULT_URL
    """Separated by commas."""
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)
    creds: Path | None = None
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    nkey: Path | None = None
    """A file with a user's seed."""
    tls_first: bool = False
    js_domain: str | None = None
    inbox_prefix: str | None = None

    def check(self) -> None:
        if self.js_domain is not None and ("." in self.js_domain or not _TOKENS.fullmatch(self.js_domain)):
            raise SetupError(f"the JetStream domain {self.js_domain!r} must be one token of a subject")
        if self.inbox_prefix is not None and not _TOKENS.fullmatch(self.inbox_prefix):
            raise SetupError(f"the inbox prefix {self.inbox_prefix!r} must be a subject, with no wildcard or last dot")
        if self.creds and self.nkey:
            raise SetupError("give either a credentials file or an NKey, not both")

    def servers(self) -> list[Server]:
        if not (urls := [url.strip() for url in self.urls.split(",") if url.strip()]):
            raise SetupError(f"give one or more NATS URLs, such as {DEFAULT_URL}")
        return [_server(url, number) for number, url in enumerate(urls, 1)]

    def tls_context(self) -> ssl.SSLContext | None:
        if not (self.tls_ca or self.tls_cert or self.tls_first):
            return None
        try:
            context = ssl.create_default_context(cafile=self.tls_ca)
            if self.tls_cert:
                context.load_cert_chain(self.tls_cert, self.tls_key)
        except OSError as error:
            raise SetupError(f"cannot load the TLS files for NATS: {error}") from error
        return context

    def read_creds(self) -> str | None:
        """In the one layout that nats-py reads. It loops for ever on a file with no JWT."""
        if self.creds is None:
            return None
        jwt, seed = _find(self.creds, _JWT, "user JWT"), _find(self.creds, _SEED, "user seed")
        return f"-----BEGIN NATS USER JWT-----\n{jwt}\n-----BEGIN USER NKEY SEED-----\n{seed}\n"

    def read_seed(self) -> str | None:
        return _find(self.nkey, _SEED, "user seed, which starts with SU") if self.nkey else None


def _server(url: str, number: int) -> Server:
    """An error does not quote the URL, which may hold a password."""
    try:
        parts = urlsplit(url if "://" in url else f"nats://{url}")
        port = parts.port or _PORTS[parts.scheme]
        if not parts.hostname or parts.scheme not in _PORTS or "@" in parts.path + parts.query + parts.fragment:
            raise ValueError
    except (ValueError, KeyError):
        raise SetupError(
            f"NATS URL {number} is not [nats|tls|ws|wss://][user:password@]host[:port]. "
            "In a password, write , / ? # and % as %2C %2F %3F %23 and %25"
        ) from None
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    user, password = (None if each is None else unquote(each) for each in (parts.username, parts.password))
    return Server(parts.scheme, f"{host}:{port}{parts.path if parts.scheme.startswith('ws') else ''}", user, password)


def _find(file: Path, pattern: re.Pattern[str], what: str) -> str:
    try:
        found = pattern.search(Path(file).read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read {file} as UTF-8: {error}") from None
    if found is None:
        raise SetupError(f"{file} has no {what}")
    return found[1]
