"""The tokenizers that the audit watches. Runs under the tracer: `-m ... SUBJECT FILE`."""

import sys
from collections.abc import Callable

import tokenizers

from otro import PoolSettings, SecretText, Tokenizer
from otro.secret import PADDING
from otro_audit.stretches import trace_requests

_CHUNK_BYTES = 4
_WARM_UP = [
    ("It's 12:30,\n\tand Zoë paid €5 <b>now</b>.  患者 🦦", 0),
    ("e\u0301 " + "a" * 300, 0),
    ("so " * 1400, 1024),
]

Work = Callable[[bytes], object]


def request(text: SecretText, chunk: int) -> bytes:
    """With a `chunk` of 0 the text is encoded whole."""
    return chunk.to_bytes(_CHUNK_BYTES) + text.padded


def unprotected(path: str) -> Work:
    reference = tokenizers.Tokenizer.from_file(path)
    return lambda request: reference.encode(request[_CHUNK_BYTES:].rstrip(PADDING).decode())


def otro(path: str) -> Work:
    # A forked child builds its own copy, under a fresh key, as part of its trace.
    tokenizer = Tokenizer.from_pretrained(path, pool=PoolSettings(workers=0, encode_replicas=1))

    def encode(request: bytes) -> object:
        text = SecretText(request[_CHUNK_BYTES:])
        if chunk := int.from_bytes(request[:_CHUNK_BYTES]):
            return list(tokenizer.encode_chunks(text, chunk))
        return tokenizer.encode_secret(text)

    return encode


if __name__ == "__main__":
    subject, path = sys.argv[1:]
    work = unprotected(path) if subject == "unprotected" else otro(path)
    trace_requests(work, [request(SecretText.seal(text), chunk) for text, chunk in _WARM_UP])
