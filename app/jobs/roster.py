"""Who is alive on a shared Postgres. DBOS does not notice by itself that a worker is gone."""

import socket
import threading
import uuid
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, LiteralString

import psycopg
from psycopg.types.json import Jsonb

from gradsight.app.errors import UnavailableError
from gradsight.app.jobs.worker import WorkerState

_CREATE = """
DO $$ BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('gradsight_members'));
    CREATE TABLE IF NOT EXISTS gradsight_members (
        id text PRIMARY KEY, folder text NOT NULL, models text[] NOT NULL, seen timestamptz NOT NULL
    );
    ALTER TABLE gradsight_members
        ADD COLUMN IF NOT EXISTS extensions jsonb NOT NULL DEFAULT '{}',
        ADD COLUMN IF NOT EXISTS troubles jsonb NOT NULL DEFAULT '{}',
        ADD COLUMN IF NOT EXISTS offered text[] NOT NULL DEFAULT '{}';
    DELETE FROM gradsight_members WHERE seen < now() - interval '1 day';
END $$
"""
_BEAT = """
INSERT INTO gradsight_members VALUES (%s, %s, %s, now(), %s, %s, %s)
ON CONFLICT (id) DO UPDATE
SET seen = now(), models = excluded.models, extensions = excluded.extensions,
    troubles = excluded.troubles, offered = excluded.offered
"""
# Only the database's clock is used. Nobody could report while it was down, so that time is free.
_ALIVE = """
SELECT id, folder, offered, models, extensions, troubles FROM gradsight_members
WHERE greatest(seen, pg_postmaster_start_time()) > now() - make_interval(secs => %s)
ORDER BY id
"""


@dataclass(frozen=True)
class Member:
    id: str
    folder: str
    offered: Sequence[str]  #: The identities for which it may yet store a new evaluation.
    state: WorkerState


class Roster:
    """This process's row. `members` is as of the last look, so reading it never waits."""

    def __init__(
        self,
        url: str,
        timeout: float,
        state: Callable[[], WorkerState],
        offered: Callable[[], Collection[str]],
    ) -> None:
        self.id = f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}"
        self.url, self.timeout, self.members = url, timeout, list[Member]()
        self._state, self._offered = state, offered
        self._connection: psycopg.Connection[tuple[Any, ...]] | None = None
        self._lock = threading.Lock()

    def look(self, folder: str) -> list[Member]:
        """The members that are alive. They must all use the data folder whose id is `folder`."""
        rows = self._execute(_ALIVE, [self.timeout])
        self.members = [Member(row[0], row[1], row[2], WorkerState(*row[3:])) for row in rows]
        if strangers := [member for member in self.members if member.folder != folder]:
            self._close()
            raise UnavailableError(
                f"{strangers[0].id} uses this database with another data folder; point "
                "GRADSIGHT_DATA_DIR at one shared folder, or use a database for each."
            )
        return self.members

    def beat(self, folder: str) -> None:
        own = self._state()
        state = [own.models, Jsonb(own.extensions), Jsonb(own.troubles)]
        self._execute(_BEAT, [self.id, folder, *state, list(self._offered())])

    def leave(self) -> None:
        """Lets the others take over at once, and not only after the timeout."""
        with suppress(UnavailableError):
            self._execute("DELETE FROM gradsight_members WHERE id = %s", [self.id])
        self._close()

    def _execute(self, query: LiteralString, values: Sequence[Any]) -> list[tuple[Any, ...]]:
        with self._lock:
            if self._connection is not None:
                with suppress(psycopg.Error):  # The connection may have outlived its server.
                    return _rows(self._connection.execute(query, values))
                self._disconnect()
            try:
                self._connection = psycopg.connect(
                    self.url, autocommit=True, connect_timeout=3, tcp_user_timeout=10_000
                )
                self._connection.execute(_CREATE)
                return _rows(self._connection.execute(query, values))
            except psycopg.Error as error:
                self._disconnect()
                raise UnavailableError(
                    f"The database cannot be used ({_cause(error)}); check that it runs and that "
                    "GRADSIGHT_DATABASE_URL is right. Stored evaluations continue when it is back."
                ) from None

    def _close(self) -> None:
        with self._lock:
            self._disconnect()

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None


def _rows(cursor: psycopg.Cursor[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    return cursor.fetchall() if cursor.description else []


def _cause(error: psycopg.Error) -> str:
    """The cause alone: no address, and no piece of a malformed URL, which may hold a password."""
    if isinstance(error, psycopg.ProgrammingError) and error.sqlstate is None:
        return "its URL is malformed"
    return str(error).partition("\n")[0].rpartition(": ")[2].strip()
