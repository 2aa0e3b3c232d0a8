"""The parts of a message or of a tool's result, in all three APIs' forms.

What a model cannot take in becomes a note to it. An agent sends its whole history with every turn, so refusing one
screenshot would end its conversation for good.
"""

from segue_router.apis.bodies import Ignored, read, unsupported_type
from segue_router.apis.replies import Json
from segue_schemas.chat import TextPart

Content = str | list[Json]
_TEXTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_PICTURES = ("image", "image_url", "input_image", "computer_screenshot")
_FILES = ("file", "input_file", "document")
_SOUNDS = ("input_audio",)
_PICTURE_NOTE = "[A picture was here, but this model cannot see pictures.]"
_FILE_NOTE = "[A file was attached here, but this model can read only text.]"
_SOUND_NOTE = "[A recording was here, but this model cannot hear.]"


def text_of(content: Content, at: str, ignored: Ignored) -> str:
    """Content in one piece or several, which stands `at` that field."""
    if isinstance(content, str):
        return content
    return "\n".join([text_of_part(part, f"{at}[{index}]", ignored) for index, part in enumerate(content)])


def text_of_part(part: Json, at: str, ignored: Ignored) -> str:
    kind = part.get("type")
    if kind in _TEXTS:
        return read(part | {"type": "text"}, TextPart, at, ignored).text
    if kind == "refusal":
        return read({"type": "text", "text": part.get("refusal")}, TextPart, at, ignored).text
    if kind in ("document", "search_result") and (text := _quoted(part, at, ignored)) is not None:
        return text
    for kinds, note in ((_PICTURES, _PICTURE_NOTE), (_FILES, _FILE_NOTE), (_SOUNDS, _SOUND_NOTE)):
        if kind in kinds:
            ignored.withhold(f"{at}.{kind}")
            return note
    raise unsupported_type(kind, at, "only text, pictures and files")


def _quoted(part: Json, at: str, ignored: Ignored) -> str | None:
    """One of Anthropic's documents or search results, if it is made of text."""
    source = part.get("source")
    holder = source if isinstance(source, dict) else part
    content = holder.get("data") if holder.get("type") == "text" else holder.get("content")
    if isinstance(content, list) and all(isinstance(each, dict) and "content" not in each for each in content):
        if any(each.get("type") == "document" for each in content):
            raise unsupported_type("document", f"{at}.source.content[]", "as documents cannot be nested")
        content = text_of(content, f"{at}.content", ignored)
    if not isinstance(content, str):
        return None
    heading = [each for each in (part.get("title"), source, part.get("context")) if each and isinstance(each, str)]
    return "\n".join([*heading, content])
