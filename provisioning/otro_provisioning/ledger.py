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
from typing import Annotated

from pydantic import AfterValidator, TypeAdapter, ValidationError

from otro_base.errors import ToolError
from otro_protocol.tenants import TenantName
from otro_provisioning.operator_port import Count, Counts, Usage

COUNTS = tuple(Counts.model_fields)
_Day = Annotated[str, AfterValidator(lambda day: date.fromisoformat(day).isoformat())]
# The boot, the tenant, the day in UTC, and the COUNTS.
Row = tuple[str, TenantName, _Day, Count, Count, Count, Count]

_ROWS = TypeAdapter(list[Row])
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_CREATE = f"""CREATE TABLE IF NOT EXISTS readings_v1
    (boot, tenant, day, {", ".join(COUNTS)}, PRIMARY KEY (boot, tenant, day)) WITHOUT ROWID"""
_STORE = f"""INSERT INTO readings_v1 VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE
    SET {", ".join(f"{name} = max({name}, excluded.{name})" for name in COUNTS)}"""


class DamagedLedgerError(ToolError):
    """Trying again won't help, as it may with a busy file or a full disk."""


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
            rows = database.execute("SELECT * FROM readings_v1 ORDER BY boot, tenant, day")
            return _ROWS.validate_python(rows.fetchall())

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
            with closing(sqlite3.connect(self.path, timeout=10)) as database, database:
                database.execute(_CREATE)
                yield database
        except (sqlite3.Error, ValidationError, UnicodeDecodeError) as error:
            # An error without a code is of text or values that no ledger holds.
            if getattr(error, "sqlite_errorcode", _DAMAGE[0]) & 0xFF in _DAMAGE:
                remedy = "Restore it from a backup, or move it away to collect from the hosts anew."
                raise DamagedLedgerError(f"{self.path} is damaged", remedy) from error
            remedy = "Check the free space, and that no other program has it open."
            raise ToolError(f"can't use {self.path}: {error}", remedy) from error
