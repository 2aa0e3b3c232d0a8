"""Opens pictures within their limits, the same way on routers and workers. All of it blocks, so use a thread."""

import binascii
import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from PIL import Image, ImageOps, UnidentifiedImageError

from segue_schemas.errors import InvalidField, RequestError
from segue_schemas.images import MAX_ASPECT_RATIO, MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_REQUEST_PIXELS

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
"""Pillow knows many more, and some of those run other programs."""
_SLICE = 3 << 18
"""Base64 keeps the GIL, so it is done in slices. They are a whole number of its groups, as bytes and as text."""
_MOST_HEAD_CHARS = 256
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_NO_DIGITS = b" \t\r\n="


@dataclass(frozen=True, slots=True)
class Picture:
    """A picture's file, whose head has been read. Its pixels may still turn out to be broken."""

    at: str
    """The request's field that it came from."""
    data: bytes = field(repr=False)
    digest: str
    format: str
    pixels: int

    @property
    def decoding_bytes(self) -> int:
        """The most memory that `verify` takes. The decoders of JPEG and WebP keep whole copies of their own."""
        return self.pixels * (4 if self.format in ("PNG", "GIF") else 16) + len(self.data)

    def verify(self) -> None:
        with _opened(self.data, self.at) as image:
            image.load()

    def decode(self) -> Image.Image:
        """Its first frame in RGB, upright, and on white where it is transparent."""
        with _opened(self.data, self.at) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # Converting would clip its greys to white.
                upright = upright.point(lambda value: value / 257)
            if not upright.has_transparency_data:
                return upright.convert("RGB")
            white = Image.new("RGBA", upright.size, "white")
            return Image.alpha_composite(white, upright.convert("RGBA")).convert("RGB")


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str, at: str) -> Picture:
    head, comma, _ = url[:_MOST_HEAD_CHARS].partition(",")
    if not (comma and head.lower().endswith(";base64")):
        raise InvalidField.because(at, "a picture's `data:` URL must look like `data:image/png;base64,...`")
    pieces, rest = [], b""
    try:
        for start in range(len(head) + 1, len(url), _SLICE):
            digits = rest + url[start : start + _SLICE].encode("ascii").translate(_URL_SAFE, _NO_DIGITS)
            whole = len(digits) - len(digits) % 4
            pieces.append(binascii.a2b_base64(digits[:whole], strict_mode=True))
            rest = digits[whole:]
        pieces.append(binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True))
    except ValueError:
        raise InvalidField.because(at, "the picture is not valid base64") from None
    return read_file(b"".join(pieces), at)


def read_file(data: bytes, at: str) -> Picture:
    check_image_size(len(data), at)
    with _opened(data, at) as image:
        (width, height), kind = image.size, image.format or ""
    if width * height > MAX_IMAGE_PIXELS:
        raise InvalidField.because(at, f"the picture has {width} by {height} pixels, and may have {MAX_IMAGE_PIXELS}")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InvalidField.because(at, f"one side of a picture may be at most {MAX_ASPECT_RATIO} times the other")
    return Picture(at, data, hashlib.sha256(data).hexdigest(), kind, width * height)


def data_url(picture: Picture) -> str:
    data = memoryview(picture.data)
    slices = (binascii.b2a_base64(data[at : at + _SLICE], newline=False) for at in range(0, len(data), _SLICE))
    return "".join([f"data:{Image.MIME[picture.format]};base64,", *(each.decode() for each in slices)])


def check_image_size(size: int, at: str) -> None:
    if size > MAX_IMAGE_BYTES:
        raise InvalidField.because(at, f"a picture may take at most {MAX_IMAGE_BYTES} bytes")


def check_total_pixels(pixels: int, at: str) -> None:
    if pixels > MAX_REQUEST_PIXELS:
        raise InvalidField.because(at, f"the pictures of a request may have {MAX_REQUEST_PIXELS} pixels in all")


@contextmanager
def _opened(data: bytes, at: str) -> Iterator[Image.Image]:
    try:
        yield Image.open(io.BytesIO(data), formats=_FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InvalidField.because(at, f"a picture may have at most {MAX_IMAGE_PIXELS} pixels") from None
    except UnidentifiedImageError:
        raise InvalidField.because(at, "the picture is not a PNG, JPEG, WebP or GIF file") from None
    except RequestError:
        raise
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise InvalidField.because(at, f"the picture is broken: {error!s:.200}") from None
