"""Fetches a picture from a domain that the operator has allowed. Nothing else is ever connected to."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass

import aiohttp
from yarl import URL

from segue_fleet.budget import TEXT_WEIGHT, reserve
from segue_fleet.images import check_image_size
from segue_schemas.errors import InvalidField, SetupError

FETCH_S = 10.0
"""For one picture, with its redirects."""
ALL_FETCHES_S = 30.0
MAX_REDIRECTS = 5
_MOST_URL_CHARS = 8192
_REDIRECTS = (301, 302, 303, 307, 308)
_CHUNK_BYTES = 256 << 10
_WEIGHT = 2 * TEXT_WEIGHT
"""A fetched byte is held as a file, and then grows by a third as the text of a request."""
_HEADERS = {"Accept": "image/png, image/jpeg, image/webp, image/gif", "Accept-Encoding": "identity"}
_MakeRoom = Callable[[int], Awaitable[None]]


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


@dataclass
class FetchTime:
    """What is left for the pictures of one request. Waits for the router's memory are no fault of their servers."""

    left_s: float = ALL_FETCHES_S


async def fetch(address: str, at: str, domains: Domains, time: FetchTime) -> bytes:
    """Errors name the request's field `at`. They never quote a URL, whose query may hold a signature."""
    now, limit_s = asyncio.get_running_loop().time, min(FETCH_S, time.left_s)
    deadline = now() + limit_s

    async def make_room(size: int) -> None:
        nonlocal deadline
        left_s = deadline - now()
        timeout.reschedule(None)
        await reserve(_WEIGHT * size)
        timeout.reschedule(deadline := now() + left_s)

    try:
        # A session of its own shares no cookie and no connection between callers.
        async with (
            asyncio.timeout_at(deadline) as timeout,
            aiohttp.ClientSession(headers=_HEADERS, timeout=aiohttp.ClientTimeout()) as session,
        ):
            data = await _follow(session, address, at, domains, make_room)
        time.left_s -= limit_s - (deadline - now())
        return data
    except TimeoutError:
        if limit_s < FETCH_S:
            raise InvalidField.because(at, f"the pictures were not all fetched within {ALL_FETCHES_S:g} s") from None
        raise InvalidField.because(at, f"the picture was not fetched within {FETCH_S:g} s") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise InvalidField.because(at, f"the picture could not be fetched: {type(error).__name__}") from None


async def _follow(
    session: aiohttp.ClientSession, address: str, at: str, domains: Domains, make_room: _MakeRoom
) -> bytes:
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
                return await _read(response, at, make_room)
            address = response.headers.get("Location", "")
    raise InvalidField.because(at, f"the picture's URL redirects more than {MAX_REDIRECTS} times")


async def _read(response: aiohttp.ClientResponse, at: str, make_room: _MakeRoom) -> bytes:
    if response.status != 200:
        raise InvalidField.because(at, f"the picture's server answered with status {response.status}")
    check_image_size(room := response.content_length or 0, at)
    await make_room(room)
    chunks, size = [], 0
    async for chunk in response.content.iter_chunked(_CHUNK_BYTES):
        check_image_size(size := size + len(chunk), at)
        if size > room:
            await make_room(size - room)
            room = size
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
