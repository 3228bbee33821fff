"""The key that a server makes for itself when it is given none, once one is needed."""

import logging
import secrets
from pathlib import Path

from gradsight.app.errors import UserError
from gradsight.app.keys import DEFAULT_NAME, Keys
from gradsight.app.runs import files
from gradsight.app.settings import Settings

log = logging.getLogger("gradsight")


def keys_for(settings: Settings) -> Keys | None:
    """The keys that every request needs. One that it makes goes to standard output, once."""
    if settings.api_keys is not None:
        if settings.no_auth:
            log.warning("Ignoring --no-auth, since GRADSIGHT_API_KEYS is set")
        return Keys(settings.api_keys.get_secret_value())
    if not settings.asks_for_a_key:
        return None
    is_new = not _path(settings).exists()
    keys = own_key(settings)
    if is_new:
        print(f"API key, shown only this once: {keys.first_secret}", flush=True)
    log.info("Requests need the API key in %s", _path(settings))
    return keys


def own_key(settings: Settings) -> Keys:
    """Read the key in the data folder, which is made if there is none."""
    path = _path(settings)
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            files.write_once(path, f"{DEFAULT_NAME}:{secrets.token_hex(24)}\n", mode=0o600)
        return Keys(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(
            f"Cannot keep an API key in {path} ({error.strerror}); change --data-dir, or set "
            "GRADSIGHT_API_KEYS."
        ) from None
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}); delete it to get a new key.") from None


def _path(settings: Settings) -> Path:
    return settings.data_dir.expanduser().absolute() / "api-key"
