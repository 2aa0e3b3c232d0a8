"""The parts of a message or of a tool's result, in all three APIs' forms.

What a model cannot take in becomes a note to it. An agent sends its whole history with every turn, so refusing one
screenshot would end its conversation for good.
"""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from segue_router.apis.bodies import Ignored, read, unsupported_type
from segue_router.apis.replies import Json
from segue_schemas.chat import TextPart
from segue_schemas.images import PICTURE_NOTE

Content = str | list[Json]
_TEXTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_PICTURES = ("image", "image_url", "input_image", "computer_screenshot")
_FILES = ("file", "input_file", "document")
_SOUNDS = ("input_audio",)
_FILE_NOTE = "[A file was attached here, but this model can read only text.]"
_SOUND_NOTE = "[A recording was here, but this model cannot hear.]"
_ELSEWHERE_NOTE = "[A picture was here, but its file was not sent along.]"


def content_of(content: Content, at: str, ignored: Ignored) -> Content:
    """An API's content, which stands `at` that field, as a chat's. That is one text unless it has a picture."""
    if isinstance(content, str):
        return content
    return joined([content_of_part(part, f"{at}[{index}]", ignored) for index, part in enumerate(content)], "\n")


def text_of(content: Content, at: str, ignored: Ignored) -> str:
    """For a place that can hold only text, such as a thought."""
    content = content_of(content, at, ignored)
    return content if isinstance(content, str) else "\n".join(part.get("text", PICTURE_NOTE) for part in content)


def content_of_part(part: Json, at: str, ignored: Ignored) -> Content:
    kind = part.get("type")
    if kind in _TEXTS:
        return read(part | {"type": "text"}, TextPart, at, ignored).text
    if kind == "refusal":
        return read({"type": "text", "text": part.get("refusal")}, TextPart, at, ignored).text
    if kind in ("document", "search_result") and (quoted := _quoted(part, at, ignored)) is not None:
        return quoted
    if kind in _PICTURES and (url := _picture_url(part)) is not None:
        ignored.note_picture(f"{at}.{kind}")
        return [{"type": "image_url", "image_url": {"url": url}}]
    for kinds, note in ((_PICTURES, _ELSEWHERE_NOTE), (_FILES, _FILE_NOTE), (_SOUNDS, _SOUND_NOTE)):
        if kind in kinds:
            ignored.withhold(f"{at}.{kind}")
            return note
    raise unsupported_type(kind, at, "only text, pictures and files")


def joined(contents: Iterable[Content], separator: str) -> Content:
    """The `separator` goes between neighbouring texts. What stands around a picture is the template's choice."""
    pieces = [
        piece
        for content in contents
        for piece in ([content] if isinstance(content, str) else [part.get("text", part) for part in content])
    ]
    if all(isinstance(piece, str) for piece in pieces):
        return separator.join(pieces)
    parts: list[Json] = []
    for texts, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        alike: list[Any] = list(run)
        parts += [{"type": "text", "text": separator.join(alike)}] if texts else alike
    return parts


def _picture_url(part: Json) -> str | None:
    """None for one that is kept in another server's files, as after a conversation has moved to Segue."""
    url, source = part.get("image_url"), part.get("source")
    source = source if isinstance(source, dict) else {}
    if url is None and (part.get("file_id") or source.get("file_id")):
        return None
    if source.get("type") == "base64" and isinstance(source.get("data"), str):
        return f"data:;base64,{source['data']}"  # A file's own bytes say what it is, more surely than `media_type`.
    url = url.get("url") if isinstance(url, dict) else url or source.get("url")
    return url if isinstance(url, str) else ""  # That is refused later, and only for a model that would look.


def _quoted(part: Json, at: str, ignored: Ignored) -> Content | None:
    """One of Anthropic's documents or search results, if it is made of text and pictures."""
    source = part.get("source")
    holder = source if isinstance(source, dict) else part
    content = holder.get("data") if holder.get("type") == "text" else holder.get("content")
    if isinstance(content, list) and all(isinstance(each, dict) and "content" not in each for each in content):
        if any(each.get("type") == "document" for each in content):
            raise unsupported_type("document", f"{at}.source.content[]", "as documents cannot be nested")
        content = content_of(content, f"{at}.content", ignored)
    elif not isinstance(content, str):
        return None
    heading = [each for each in (part.get("title"), source, part.get("context")) if each and isinstance(each, str)]
    return joined([*heading, content], "\n")
