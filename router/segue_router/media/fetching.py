"""Fetches a picture from a domain that the operator has allowed. Nothing else is ever connected to."""

import asyncio
from collections.abc import Iterable

import aiohttp
from yarl import URL

from segue_fleet.budget import TEXT_WEIGHT, reserve
from segue_fleet.images import check_image_size
from segue_schemas.errors import InvalidField, SetupError

FETCH_S = 10.0
"""For one picture, with its redirects."""
MAX_REDIRECTS = 5
_MOST_URL_CHARS = 8192
_REDIRECTS = (301, 302, 303, 307, 308)
_CHUNK_BYTES = 256 << 10
_WEIGHT = 2 * TEXT_WEIGHT
"""A fetched byte is held as a file, and then grows by a third as the text of a request."""
_HEADERS = {"Accept": "image/png, image/jpeg, image/webp, image/gif", "Accept-Encoding": "identity"}


class Domains:
    """Each is a host, `*.` and a domain for all hosts below it, or either with a port."""

    def __init__(self, domains: Iterable[str]) -> None:
        self._allowed = [_parsed(domain) for domain in domains]

    def allow(self, url: URL) -> bool:
        host = (url.raw_host or "").lower().removesuffix(".")
        return url.scheme in ("http", "https") and any(
            (host.endswith(f".{name}") if below else host == name) and port in (None, url.port)
            for name, below, port in self._allowed
        )


async def fetch(address: str, at: str, domains: Domains) -> bytes:
    """Errors name the request's field `at`. They never quote a URL, whose query may hold a signature."""
    try:
        # A session of its own shares no cookie and no connection between callers.
        async with asyncio.timeout(FETCH_S), aiohttp.ClientSession(headers=_HEADERS) as session:
            return await _follow(session, address, at, domains)
    except TimeoutError:
        raise InvalidField.because(at, f"the picture was not fetched within {FETCH_S:g} s") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise InvalidField.because(at, f"the picture could not be fetched: {type(error).__name__}") from None


async def _follow(session: aiohttp.ClientSession, address: str, at: str, domains: Domains) -> bytes:
    url = URL()
    for redirects in range(MAX_REDIRECTS + 1):
        if len(address) > _MOST_URL_CHARS or not (redirects or address.lower().startswith(("http://", "https://"))):
            forms = f"a `data:` URL, or an `http:` or `https:` URL of up to {_MOST_URL_CHARS} characters"
            raise InvalidField.because(at, f"a picture needs {forms}")
        # The very object that is checked is the one that is fetched, so no second parser can read another host.
        url = url.join(URL(address, encoded=address.isascii() and " " not in address))
        if not domains.allow(url):
            what = "the picture's URL redirects to a domain that" if redirects else "the picture's domain"
            advice = "send a `data:` URL, or add the domain to the router's --allowed-media-domains"
            raise InvalidField.because(at, f"{what} is not allowed: {advice}")
        async with session.get(url, allow_redirects=False) as response:
            if response.status not in _REDIRECTS:
                return await _read(response, at)
            address = response.headers.get("Location", "")
    raise InvalidField.because(at, f"the picture's URL redirects more than {MAX_REDIRECTS} times")


async def _read(response: aiohttp.ClientResponse, at: str) -> bytes:
    if response.status != 200:
        raise InvalidField.because(at, f"the picture's server answered with status {response.status}")
    check_image_size(response.content_length or 0, at)
    chunks, size = [], 0
    async for chunk in response.content.iter_chunked(_CHUNK_BYTES):
        check_image_size(size := size + len(chunk), at)
        await reserve(_WEIGHT * len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


def _parsed(domain: str) -> tuple[str, bool, int | None]:
    name = domain.strip().removeprefix("*.")
    try:
        url = URL(f"//{name}")
        host, port = url.raw_host, url.explicit_port
    except ValueError:
        host = port = None
    if not host or any(character in name for character in "/*@?# "):
        raise SetupError(f"--allowed-media-domains takes names such as example.com or *.example.com, not {domain!r}")
    return host.lower().removesuffix("."), domain.strip().startswith("*."), port
