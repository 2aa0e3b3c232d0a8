"""Makes a request's pictures part of it, so that no worker fetches anything and a resumed answer sees the same."""

import asyncio
from collections import OrderedDict
from collections.abc import Iterable

from msgspec.structs import replace

from segue_fleet.budget import current_lease
from segue_fleet.images import Picture, check_total_pixels, data_url, is_data_url, read_data_url, read_file
from segue_router.media.fetching import Domains, FetchTime, fetch
from segue_schemas.bodies import MAX_REQUEST_BYTES
from segue_schemas.chat import ImagePart, ImageUrl
from segue_schemas.errors import InvalidField
from segue_schemas.images import counted_images, replace_images
from segue_schemas.request import Request

_DECODING_AT_ONCE = 2
_MOST_REMEMBERED = 8192


class Pictures:
    def __init__(self, allowed_domains: Iterable[str]) -> None:
        self._domains = Domains(allowed_domains)
        self._threads = asyncio.Semaphore(_DECODING_AT_ONCE)
        self._whole: OrderedDict[tuple[str, str], None] = OrderedDict()
        """Agents send every screenshot again with each turn. Callers are kept apart, or the time would tell."""

    async def attach(self, request: Request, fetched: dict[str, str]) -> tuple[Request, int]:
        """The request with every picture checked and in it, and by how many bytes that has made it grow.

        `fetched` has the `data:` URL for each remote one that need not be fetched again, and gains the others.
        """
        pixels = grown = size = 0
        time = FetchTime()
        for at, image in await asyncio.to_thread(counted_images, request.messages):
            remote = not is_data_url(image.source)
            if remote and image.url not in fetched:
                data = await fetch(image.url, at, self._domains, time)
                picture = await asyncio.to_thread(read_file, data, at)
                fetched[image.url] = await asyncio.to_thread(data_url, picture)
            source = fetched[image.url] if remote else image.source
            grown, size = grown + remote * len(source), size + len(source)
            if size > MAX_REQUEST_BYTES:
                raise InvalidField.because(at, f"a request's pictures may take {MAX_REQUEST_BYTES} bytes as base64")
            picture = await asyncio.to_thread(read_data_url, source, at)
            check_total_pixels(pixels := pixels + picture.pixels, at)
            await self._verify(picture)
        if not fetched:
            return request, 0

        def with_file(image: ImageUrl) -> ImagePart:
            return ImagePart(image if is_data_url(image.source) else ImageUrl(image.url, fetched[image.url]))

        messages = await asyncio.to_thread(replace_images, request.messages or [], with_file)
        return replace(request, messages=messages), grown

    async def _verify(self, picture: Picture) -> None:
        """Only decoding shows that a file is whole. A worker would find out too, but not before the request's turn."""
        key = current_lease().caller, picture.digest
        if key not in self._whole:
            with current_lease().another() as lease:
                await lease.reserve(picture.decoding_bytes)
                async with self._threads:
                    await asyncio.to_thread(picture.verify)
        self._whole[key] = None
        self._whole.move_to_end(key)
        if len(self._whole) > _MOST_REMEMBERED:
            self._whole.popitem(last=False)
