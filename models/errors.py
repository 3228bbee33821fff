"""The failures that a user can cause, and the wording their messages share."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class ModelError(ValueError):
    """A model, checkpoint or manifest cannot be used.

    The one-line message says why, and what to do. Where a checkpoint needs code, `starter` is the
    text of a `net.py` and a manifest to begin from, and a traceback shows it below the message.
    """

    def __init__(self, message: str, *, starter: str | None = None) -> None:
        super().__init__(" ".join(message.splitlines()))
        self.starter: str | None = starter
        if starter:
            self.add_note(f"\n{starter}")


class NeedsCodeError(ModelError):
    """A checkpoint holds another network than the one built, and code could build the right one."""


class TransformError(ModelError):
    """A user's transform is random, fails, or moves the pixels in a way that cannot be followed."""


class LabelError(ModelError):
    """A class is unknown or ambiguous, or a list of labels cannot be read."""


class QuestionError(ModelError):
    """A question does not fit the model's task, or has no answer on this image."""


def shorten(text: str, limit: int = 80) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few of `names`, and how many more there are."""
    listed = [shorten(str(name), 160) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest


def suggestion(text: str, known: Iterable[str]) -> str:
    """A sentence to append that offers what `text` may be a misspelling of, or nothing."""
    close = get_close_matches(shorten(text), list(known))
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


def require_known(name: str, known: Collection[str], noun: str = "key") -> None:
    if name not in known:
        hint = suggestion(str(name), known) or f" Use {', '.join(known)}."
        raise ModelError(f"The {noun} {name!r} is unknown.{hint}")


def reason(error: BaseException) -> str:
    """Another library's exception, brief enough to quote in a message."""
    return shorten(f"{type(error).__name__}: {' '.join(str(error).split())}", 240).rstrip(":. ")


@contextmanager
def as_model_error(cause: str, advice: str) -> Iterator[None]:
    """Turn whatever a library or the user's code raises into a `ModelError`.

    Parsers fed a damaged file raise nearly any type, so there is no useful narrower catch.
    """
    try:
        yield
    except ModelError:
        raise
    except (Exception, SystemExit) as error:
        raise ModelError(f"{cause} ({reason(error)}). {advice}") from error
