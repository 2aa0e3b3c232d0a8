"""The pictures in a chat's messages, and their limits."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from msgspec.structs import replace

from segue_schemas.chat import ImagePart, ImageUrl, Message, TextPart
from segue_schemas.errors import InvalidField

MAX_IMAGES = 100
"""In one request."""
MAX_IMAGE_BYTES = 20 << 20
MAX_IMAGE_PIXELS = 25_000_000
MAX_REQUEST_PIXELS = 200_000_000
MAX_ASPECT_RATIO = 200
"""Many processors scale a picture by its shorter side, which would make a thin one enormous."""
PICTURE_NOTE = "[A picture was here, but this model cannot see pictures.]"

Part = TextPart | ImagePart


def images_in(messages: Iterable[Message] | None) -> Iterator[tuple[str, ImageUrl]]:
    """Each picture in order, after the name of its field."""
    for number, message in enumerate(messages or ()):
        for index, part in enumerate(message.content if isinstance(message.content, list) else ()):
            if isinstance(part, ImagePart):
                yield f"messages[{number}].content[{index}]", part.image_url


def counted_images(messages: Iterable[Message] | None) -> list[tuple[str, ImageUrl]]:
    """The same for a model that will see them, which takes only so many."""
    images = list(islice(images_in(messages), MAX_IMAGES + 1))
    if len(images) > MAX_IMAGES:
        raise InvalidField.because(images[-1][0], f"a request may have at most {MAX_IMAGES} pictures")
    return images


def has_images(messages: Iterable[Message] | None) -> bool:
    return any(images_in(messages))


def replace_images(messages: list[Message], substitute: Callable[[ImageUrl], Part]) -> list[Message]:
    """Calls `substitute` for each picture in order."""

    def changed(message: Message) -> Message:
        if not isinstance(message.content, list):
            return message
        parts = [substitute(each.image_url) if isinstance(each, ImagePart) else each for each in message.content]
        return replace(message, content=parts)

    return [changed(message) for message in messages]


def with_notes(messages: list[Message]) -> list[Message]:
    """For a model that cannot see."""
    return replace_images(messages, lambda _: TextPart(PICTURE_NOTE))


def as_sent(messages: list[Message]) -> list[Message]:
    """Without what a router has fetched, which may differ between two tries of one request."""
    return replace_images(messages, lambda image: ImagePart(ImageUrl(image.url)))
