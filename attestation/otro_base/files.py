"""Bounded reads, all-or-nothing writes and locks of the files that users name."""

import io
import os
import re
import secrets
import shutil
import sys
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from otro_base.errors import RefusedError, UsageError
from otro_base.reasons import Reason
from otro_base.schema import MAX_DOCUMENT_BYTES, Document, describe

_MAX_FOLDER_ENTRIES = 2048

D = TypeVar("D", bound=Document)


def read(path: Path, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
    """At most one byte more than `limit`, so that the parser can refuse an oversized file."""
    try:
        with path.open("rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"can't read {path}: {error.strerror}", "Check the path.") from error


def read_folder(folder: Path, limit: int) -> list[bytes]:
    """The contents of the files directly in `folder` that have at most `limit` bytes."""
    try:
        paths = sorted(path for path in folder.iterdir() if path.is_file())
    except OSError as error:
        raise UsageError(f"can't list {folder}: {error.strerror}", "Check the path.") from error
    if len(paths) > _MAX_FOLDER_ENTRIES:
        raise UsageError(
            f"{folder} holds more than {_MAX_FOLDER_ENTRIES} files", "Name a smaller folder."
        )
    return [data for path in paths if len(data := read(path, limit)) <= limit]


def load(kind: type[D], path: Path, limit: int = MAX_DOCUMENT_BYTES) -> D:
    """Reads a document that is the user's own file, not evidence to be judged."""
    try:
        return kind.parse(read(path, limit), Reason.BUNDLE_MALFORMED, limit)
    except RefusedError as error:
        raise UsageError(f"{path}: {error.detail}", "Check that this is the right file.") from error


def read_text(path: Path, limit: int) -> str:
    data = read(path, limit)
    if len(data) > limit:
        raise UsageError(f"{path} is larger than {limit} bytes", "Check that it is the right file.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text", "Save it as UTF-8.") from error


def parse_toml(kind: type[D], text: str, path: Path, remedy: str) -> D:
    try:
        return kind.model_validate(tomllib.loads(text))
    except ValidationError as error:
        problems = describe(error).replace("a valid tuple", "a list in [brackets]")
        raise UsageError(f"{path}: {problems}", remedy) from error
    except (ValueError, RecursionError) as error:
        # Escaped, since the culprit is often a curly quote or an invisible space.
        place = re.search(r"\(at line (\d+), column \d+\)$", str(error))
        line = ": " + ascii(text.split("\n")[int(place[1]) - 1][:200]) if place else ""
        raise UsageError(f"{path} is not valid TOML: {error}{line}", remedy) from error


def write(path: Path, data: bytes) -> None:
    """Keeps the mode of a file that it replaces, and outlasts a loss of power."""
    draft = path.parent / f".{path.name}.{secrets.token_hex(4)}.tmp"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                with suppress(FileNotFoundError):
                    shutil.copymode(path, draft)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
            if sys.platform != "win32":
                _sync(path.parent)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"can't write {path}: {error.strerror}", "Check the path.") from error


def create(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Never replaces a file. `mode` applies from the first byte."""
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
    except OSError as error:
        raise UsageError(f"can't create {path}: {error.strerror}", "Name a new file.") from error


@contextmanager
def locked(path: Path, *, busy: UsageError | None = None) -> Iterator[None]:
    """Hold this from reading a file until after writing it, so that no other's edit is lost.

    It waits for other processes and threads or, if `busy` is given, raises that. It is not
    re-entrant. The lock is a hidden file beside `path`, since `write` replaces `path` itself.
    """
    real = path.resolve()
    lock = real.with_name(f".{real.name}.lock")
    with ExitStack() as stack:
        try:
            lock.parent.mkdir(parents=True, exist_ok=True)
            hold = _hold_on_windows if sys.platform == "win32" else _hold
            stack.enter_context(hold(lock, wait=busy is None))
        except (BlockingIOError, TimeoutError) as error:
            raise busy or error from None
        except OSError as error:
            raise UsageError(f"can't write {path}: {error.strerror}", "Check the path.") from error
        yield


@contextmanager
def _hold(lock: Path, *, wait: bool) -> Iterator[None]:
    """Leaves no file behind, and needs no library on a host or in the guest."""
    import fcntl

    while True:
        with lock.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            # Otherwise the last holder removed this file while we waited for it.
            if os.fstat(file.fileno()).st_nlink:
                try:
                    yield
                finally:
                    lock.unlink(missing_ok=True)
                return


@contextmanager
def _hold_on_windows(lock: Path, *, wait: bool) -> Iterator[None]:
    from filelock import FileLock

    with FileLock(lock, timeout=-1 if wait else 0):
        yield


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
