"""The serial console: all that the operator sees of a guest that does not serve."""

import fcntl
import logging
import os
import queue
import re
import termios
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self, TextIO

from otro_base.errors import AdvisedError
from otro_protocol.console import evidence_lines

_MAX_LINE = 900
_MAX_WAITING_LINES = 64
_MAX_OUTPUT_SEARCHED = 1 << 16


class _Backlog(logging.Handler):
    def __init__(self, records: queue.Queue[logging.LogRecord]) -> None:
        super().__init__()
        self.queue = records

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self.queue.put_nowait(record)


class Console:
    def __init__(self, stream: TextIO, held_back: int | None = None) -> None:
        self._stream = stream
        # A file in memory, with all else that this process and its children print.
        self._held_back = held_back
        self._has_tenants = False

    @classmethod
    def take_over(cls) -> Self:
        """Silences all else, in child processes too: an engine's crash dump quotes requests."""
        stream = os.fdopen(os.dup(1), "w")
        held_back = os.memfd_create("output")
        fcntl.fcntl(held_back, fcntl.F_SETFL, os.O_APPEND)
        os.dup2(held_back, 1)
        os.dup2(held_back, 2)
        return cls(stream, held_back)

    def say(self, line: str) -> None:
        self._write("otro: " + "".join(c if c.isprintable() else " " for c in line[:_MAX_LINE]))

    def show_evidence(self, **collect: Callable[[], bytes]) -> None:
        """Only for diagnosis. A later step needs the same evidence, and refuses without it."""
        for name, read in collect.items():
            try:
                self._write("\n".join(evidence_lines(**{name: read()})))
            except AdvisedError as error:
                self.say(f"There is no {name.replace('_', ' ')}: {error.detail}")

    def show_log(self) -> logging.Handler:
        """Of OTRO's own logger alone, whose lines never quote a tenant.

        A serial port is slow, so a thread writes them, and a flood loses lines instead of stalling
        requests.
        """
        handler = _Backlog(queue.Queue(_MAX_WAITING_LINES))

        def write_lines() -> None:
            while True:
                for line in handler.queue.get().getMessage().splitlines():
                    self.say(line)

        threading.Thread(target=write_lines, daemon=True).start()
        log = logging.getLogger("otro")
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        return handler

    @contextmanager
    def step(self, title: str) -> Iterator[None]:
        self.say(title)
        yield

    def expect_tenants(self) -> None:
        """From now on an exception's message could quote a tenant, so only its type is shown."""
        self._has_tenants = True

    def discard_output(self) -> None:
        if self._held_back is not None:
            os.ftruncate(self._held_back, 0)

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Whatever goes wrong ends the process, and with it the guest."""
        try:
            yield
        except Exception as error:
            if self._has_tenants:
                self.say(f"failed: {type(error).__name__}")
            elif isinstance(error, AdvisedError):
                self.say(f"refused: {error.detail}. {error.remedy}")
            else:
                self._say_last_printed_error()
                self.say(f"refused: {type(error).__name__}: {error}")
            raise SystemExit(1) from None

    def _write(self, text: str) -> None:
        self._stream.write(f"{text}\n")
        self._stream.flush()
        # The guest may power off next.
        if self._stream.isatty():
            termios.tcdrain(self._stream)

    def _say_last_printed_error(self) -> None:
        """vLLM's engine is another process, and only prints why it can't start."""
        if self._held_back is not None:
            start = max(0, os.fstat(self._held_back).st_size - _MAX_OUTPUT_SEARCHED)
            output = os.pread(self._held_back, _MAX_OUTPUT_SEARCHED, start)
            if errors := re.findall(r"\b\w*Error: .*", output.decode(errors="replace")):
                self.say(f"last printed: {errors[-1]}")
