"""The texts that are an image-text model's classes."""

from collections.abc import Sequence
from pathlib import Path

from gradsight.models.errors import LabelError, reason, shorten
from gradsight.models.labels import Labels
from gradsight.models.tables import TableError, lines_of, parse


def as_prompts(given: str | Path | Sequence[str]) -> Labels:
    """Take the texts themselves, or read a file that has one a line or a JSON list of them."""
    texts = _read(Path(given).expanduser()) if isinstance(given, str | Path) else given
    if not isinstance(texts, Sequence) or not texts:
        raise LabelError('Give prompts as a list of texts, such as ["a cat", "a dog"].')
    for index, text in enumerate(texts):
        if not isinstance(text, str) or not text.strip():
            raise LabelError(f"Prompt {index} is {shorten(repr(text))}. Make each one a text.")
    return Labels([text.strip() for text in texts])


def no_text_side(source: str) -> LabelError:
    return LabelError(
        f"prompts are for a model of images and texts, such as CLIP or SigLIP, in transformers' "
        f"form, and {source} is not one. Leave them out, or give its classes' names as labels."
    )


def _read(path: Path) -> object:
    """Unlike a file of labels, this is never a table, since a sentence may hold commas."""
    try:
        content = parse(path.read_bytes(), path.name)
        return list(filter(str.strip, lines_of(content))) if isinstance(content, str) else content
    except TableError as error:
        raise LabelError(f"{path} {error}.") from None
    except (OSError, ValueError) as error:
        raise LabelError(
            f"Cannot read prompts from {shorten(str(path), 200)} ({reason(error)}). "
            "Give a list of texts, or a file with one a line."
        ) from error
