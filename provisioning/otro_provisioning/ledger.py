"""Tenants' usage, kept across restarts.

A row is the highest reading of one boot's counters on one day. Storing a reading or a row twice
changes nothing, so nothing is ever counted twice.
"""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from otro_base.errors import UsageError
from otro_provisioning.operator_port import Count, Counts, Usage

COUNTS = tuple(Counts.model_fields)
# The boot, the tenant, the day in UTC, and the COUNTS.
Row = tuple[str, str, str, Count, Count, Count, Count]

_CREATE = f"""CREATE TABLE IF NOT EXISTS readings_v1
    (boot, tenant, day, {", ".join(COUNTS)}, PRIMARY KEY (boot, tenant, day)) WITHOUT ROWID"""
_STORE = f"""INSERT INTO readings_v1 VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
    SET {", ".join(f"{name} = max({name}, excluded.{name})" for name in COUNTS)}"""


@dataclass(frozen=True)
class Ledger:
    path: Path

    def record(self, usage: Usage, day: date) -> None:
        self.merge(
            (
                usage.boot,
                name,
                str(day),
                c.requests,
                c.prompt_tokens,
                c.completion_tokens,
                c.text_bytes,
            )
            for name, c in usage.tenants.items()
        )

    def merge(self, rows: Iterable[Row]) -> None:
        with self._open() as database:
            database.executemany(_STORE, rows)

    def rows(self) -> list[Row]:
        with self._open() as database:
            return list(database.execute("SELECT * FROM readings_v1 ORDER BY boot, tenant, day"))

    def by_day(self) -> dict[tuple[date, str], Counter[str]]:
        """What each tenant used on each day, in order."""
        used: dict[tuple[date, str], Counter[str]] = defaultdict(Counter)
        counted: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for boot, tenant, day, *values in self.rows():
            reading = Counter(dict(zip(COUNTS, values, strict=True)))
            if rise := reading - counted[boot, tenant]:
                used[date.fromisoformat(day), tenant] += rise
                counted[boot, tenant] += rise
        return dict(sorted(used.items()))

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                database.execute(_CREATE)
                yield database
        except sqlite3.Error as error:
            remedy = "Check the free space, or restore the file from a backup."
            raise UsageError(f"can't use {self.path}: {error}", remedy) from error
