"""`summary.md`: the verdict and its figures, short enough for a comment on a pull request."""

import html
import re
from collections.abc import Iterable, Sequence

from gradsight.app.analyses.compare.report.view import ComparisonView
from gradsight.app.terminal import escaped

_MARKS = {"pass": "✅", "fail": "❌", "inconclusive": "❔"}
_MOST_ITEMS, _MOST_CHARACTERS = 12, 700
# Markup, an underscore at a word's edge, and the start of a bare link. No line begins with a text.
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def markdown(view: ComparisonView) -> str:
    record = view.record
    old, new = map(_text, view.model_names)
    blocks = [
        f"### {_MARKS[view.verdict]} {_text(record.summary)}",
        f"New: {new}. Old: {old}. Images: {len(record.images):,}.",
        _items([f"{_MARKS[view.tone_of(check)]} {_text(check.reason)}" for check in view.checks]),
    ]
    if lines := [*view.accuracy_lines, *view.score_lines, *view.output_lines]:
        rows = ((x.name, x.old, x.new, x.difference, x.interval, x.about) for x in lines)
        blocks.append(_table(("", "Old", "New", "Difference", "95% interval", ""), rows))
    if view.more_classes:
        blocks.append(f"All {len(record.classes):,} classes are in `compare.json`.")
    if record.findings:
        findings = ((each.id, each.change, each.sentence) for each in view.findings[:_MOST_ITEMS])
        blocks.append(_table(("Finding", "Change", ""), findings))
    if record.warnings:
        blocks += ["Warnings:", _items([f"⚠️ {_text(warning)}" for warning in record.warnings])]
    blocks.append("`report.html` has the pictures, and what this does not prove.")
    return "\n\n".join(blocks) + "\n"


def _text(text: str) -> str:
    """Keep text on one line, and from becoming markup, a link or a mention of somebody."""
    line = escaped(" ".join(text.split()))
    if len(line) > _MOST_CHARACTERS:
        line = line[:_MOST_CHARACTERS] + "…"
    line = html.escape(_MARKUP.sub(r"\\\g<0>", line), quote=False)
    return line.replace("@", "@\N{WORD JOINER}")


def _items(items: Sequence[str]) -> str:
    shown = list(items[:_MOST_ITEMS])
    if len(items) > _MOST_ITEMS:
        shown.append(f"And {len(items) - _MOST_ITEMS:,} more, in `compare.json`.")
    return "\n".join(f"- {item}" for item in shown)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
