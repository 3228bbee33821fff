"""The `gradsight` command.

Importing torch takes seconds, so the rest of Gradsight is imported only once the command line has
been read and there is something to run.
"""

import atexit
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import Annotated

import typer

from gradsight.app.commands.flags import COMMANDS, Flags, parser_of
from gradsight.app.terminal import escaped


def _run(flags: Flags, **_: object) -> None:
    """typer calls a command's parser with its flags, and then this with what that gave."""
    name = next(name for name, kind in COMMANDS.items() if kind is type(flags))
    with _without_collection() if "torch" not in sys.modules else nullcontext():
        from gradsight.app.logs import terminal_log

        command = import_module(f"gradsight.app.commands.{name}")
    with terminal_log(tracebacks=_is_debugging()):
        command.run(flags)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Keep the garbage collector away from what the block imports, now, later and at the exit.

    torch's modules are a million objects that never become garbage, and searching them again and
    again takes longer than a map does.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)


cli = typer.Typer(
    help="Saliency maps for image models, and measures of whether to trust them.",
    epilog="Every setting is also a GRADSIGHT_* variable.",
    add_completion=False,
    rich_markup_mode=None,
    result_callback=_run,
)
for _name, _flags in COMMANDS.items():
    cli.command(_name, epilog=_flags.epilog)(parser_of(_flags))


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("gradsight"))
        raise typer.Exit


@cli.callback()
def _options(_: Annotated[bool, typer.Option("--version", callback=_show_version)] = False) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Any failure is one line on standard error, unless GRADSIGHT_DEBUG is set.

    A model that needs code adds its starter files below that line.
    """
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        return cli(arguments, prog_name="gradsight", standalone_mode=False) or 0
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        if _is_debugging():
            raise
        print("gradsight:", escaped(" ".join(_message(error).split())), file=sys.stderr)
        if starter := getattr(error, "starter", None):
            print(escaped(f"\n{starter}"), file=sys.stderr)
        return getattr(error, "exit_code", 1)


def _is_debugging() -> bool:
    return bool(os.environ.get("GRADSIGHT_DEBUG"))


def _message(error: Exception) -> str:
    if hasattr(error, "format_message"):  # A mistake in the command line, which it may quote.
        from gradsight.models.stores import redacted

        return f"{redacted(error.format_message())} See --help."
    from gradsight.app.errors import USER_ERRORS
    from gradsight.app.logs import DEBUG_HINT

    if isinstance(error, USER_ERRORS):
        return str(error)
    if isinstance(error, OSError):
        return f"{error.strerror}: {error.filename}" if error.filename else str(error)
    return f"{type(error).__name__}: {error} {DEBUG_HINT}"
