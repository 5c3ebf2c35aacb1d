"""The tokenizers that the audit watches. Runs under the tracer: `-m ... SUBJECT FILE CHUNK`."""

import sys
from collections.abc import Callable

import tokenizers

from otro import PoolSettings, SecretText, Tokenizer
from otro.secret import PADDING
from otro_audit.stretches import trace_requests

_WARM_UP = [
    "It's 12:30,\n\tand Zoë paid €5 <b>now</b>.  患者 🦦",
    "e\u0301 " + "a" * 300,
    "so " * 1400,
]

Work = Callable[[bytes], object]


def unprotected(path: str) -> Work:
    reference = tokenizers.Tokenizer.from_file(path)
    return lambda padded: reference.encode(padded.rstrip(PADDING).decode())


def otro(path: str, chunk: int) -> Work:
    # A forked child builds its own copy, under a fresh key, as part of its trace.
    tokenizer = Tokenizer.from_pretrained(path, pool=PoolSettings(workers=0, encode_replicas=1))
    if chunk:
        return lambda padded: list(tokenizer.encode_chunks(SecretText(padded), chunk))
    return lambda padded: tokenizer.encode_secret(SecretText(padded))


if __name__ == "__main__":
    subject, path, chunk = sys.argv[1:]
    work = unprotected(path) if subject == "unprotected" else otro(path, int(chunk))
    trace_requests(work, [SecretText.seal(text).padded for text in _WARM_UP])
