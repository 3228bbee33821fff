"""API keys: their text form, and whose a bearer token is."""

import hashlib
import hmac
import re

DEFAULT_NAME = "default"
"""Who calls a server that has no keys, and the name of the key that a server makes for itself."""

_KEY = re.compile(r"([\w.@+-][\w .@+-]{0,99}?)\s*:\s*([!-~]+)")


class Keys:
    """From comma-separated `name:secret`. A name may have several secrets, while one is replaced.

    Errors give a key's position and never its text.
    """

    def __init__(self, text: str) -> None:
        self._names: dict[str, str] = {}
        for position, entry in enumerate(map(str.strip, text.split(",")), 1):
            if not entry:
                continue
            if not (key := _KEY.fullmatch(entry)):
                raise ValueError(
                    f"key {position} is not name:secret, with a name of letters, digits and "
                    "_.@+- and a secret of ASCII characters other than space and comma"
                )
            if self._names.setdefault(key[2], key[1]) != key[1]:
                raise ValueError(f"key {position} has the secret of another name; give it its own")
        if not self._names:
            raise ValueError("it holds no key; give name:secret")
        self._digests = [(_digest(secret), name) for secret, name in self._names.items()]

    @property
    def names(self) -> set[str]:
        return set(self._names.values())

    @property
    def first_secret(self) -> str:
        return next(iter(self._names))

    def name_of(self, token: str) -> str | None:
        """Takes the same time for any secret's length, and whichever key matches."""
        given = _digest(token)
        found = [name for digest, name in self._digests if hmac.compare_digest(digest, given)]
        return found[0] if found else None

    def redact(self, text: str) -> str:
        for secret in sorted(self._names, key=len, reverse=True):
            text = text.replace(secret, "[secret]")
        return text


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()
