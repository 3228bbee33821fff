"""The key that a server makes for itself when it is given none."""

import logging
import secrets

from gradsight.app.errors import UserError
from gradsight.app.keys import DEFAULT_NAME, Keys
from gradsight.app.runs import files
from gradsight.app.settings import Settings

log = logging.getLogger("gradsight")


def keys_for(settings: Settings) -> Keys | None:
    """The keys that this server takes.

    On loopback its own key is needed only for evaluations, and only by other accounts. On any
    other host every request needs it, so a new one goes to standard output, once.
    """
    if settings.api_keys is not None:
        if settings.no_auth:
            log.warning("Ignoring --no-auth, since GRADSIGHT_API_KEYS is set")
        return Keys(settings.api_keys.get_secret_value())
    if settings.no_auth:
        return None
    path = settings.data_dir.expanduser().absolute() / "api-key"
    secret = secrets.token_hex(24)
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            files.write_once(path, f"{DEFAULT_NAME}:{secret}\n", mode=0o600)
        keys = Keys(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        if not settings.asks_for_a_key:
            return None  # Maps need no data folder, and no other account can then get in.
        raise UserError(
            f"Cannot keep an API key in {path} ({error.strerror}); change --data-dir, or set "
            "GRADSIGHT_API_KEYS."
        ) from None
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}); delete it to get a new key.") from None
    if settings.asks_for_a_key:
        if keys.name_of(secret):  # Of two servers that start at once, the one whose key was kept.
            print(f"API key, shown only this once: {secret}", flush=True)
        log.info("Requests need the API key in %s", path)
    return keys
