"""Writes the table of settings in docs/running.md, from their schema."""

import re
from pathlib import Path

from gradsight.app.settings import Settings

HEAD = "| Setting | Default | Meaning |\n|---|---|---|\n"


def shown(default: object) -> str:
    if isinstance(default, list):
        default = ",".join(default)
    if isinstance(default, bool):
        return f"`{str(default).lower()}`"
    if isinstance(default, int | float):
        return f"{default:,}" if default >= 10_000 else str(default)
    return f"`{default}`" if default else ""


def table() -> str:
    rows = [
        f"| `{name.upper()}` | {shown(None if field.default_factory else field.default)} "
        f"| {field.description.removesuffix('.')} |\n"
        for name, field in Settings.model_fields.items()
    ]
    return HEAD + "".join(rows)


if __name__ == "__main__":
    page = Path(__file__).with_name("running.md")
    page.write_text(re.sub(re.escape(HEAD) + r"(\|.*\n)*", lambda _: table(), page.read_text()))
