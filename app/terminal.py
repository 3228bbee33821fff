"""Text that is safe to print."""

import re

# Control characters but for the line feed and the tab, and those that reverse a line's direction.
_STEERING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escaped(text: str) -> str:
    """Spell out the characters by which a name in `text` could steer a terminal."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], text)
