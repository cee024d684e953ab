"""A key-value cache in SQLite. A database that is full, unwritable or damaged only causes cache misses."""

import sqlite3
from collections.abc import Collection, Mapping
from contextlib import suppress

from groundling.data.caches import create_cache_directory

LOCK_TIMEOUT_SECONDS = 60


class BlobCache:
    def __init__(self) -> None:
        try:
            path = create_cache_directory("embeddings") / "vectors.sqlite"
            self._connection = sqlite3.connect(path, timeout=LOCK_TIMEOUT_SECONDS)
        except OSError, sqlite3.DatabaseError:
            self._connection = sqlite3.connect(":memory:")  # with no table, so it stores nothing
            return
        with suppress(sqlite3.DatabaseError):
            self._connection.execute("PRAGMA synchronous = NORMAL")
            self._connection.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")

    def read_entries(self, keys: Collection[bytes]) -> dict[bytes, bytes]:
        query = f"SELECT * FROM vectors WHERE key IN ({','.join('?' * len(keys))})"
        with suppress(sqlite3.DatabaseError):
            return dict(self._connection.execute(query, [*keys]))
        return {}

    def write_entries(self, entries: Mapping[bytes, bytes]) -> None:
        with suppress(sqlite3.DatabaseError), self._connection:
            self._connection.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?)", entries.items())

    def close(self) -> None:
        self._connection.close()
