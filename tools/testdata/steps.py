"""The steps that lead from a source to a piece of test data. Each turns bytes into bytes."""

import base64
import json
import lzma
import unicodedata
from collections.abc import Callable
from typing import Any, Literal, cast

from lxml import html


def _range(text: str) -> slice:
    start, stop = (int(end) if end else None for end in text.split(":"))
    return slice(start, stop)


def _json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode()


def member(data: bytes, *keys: str) -> bytes:
    """A part of a JSON document: a string's text, an array of bytes, or else JSON again."""
    value = json.loads(data)
    for key in keys:
        value = value[int(key) if isinstance(value, list) else key]
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, list) and all(isinstance(item, int) for item in value):
        return bytes(value)
    return _json(value)


def without_lines(data: bytes, *numbers: str) -> bytes:
    lines = data.splitlines(keepends=True)
    return b"".join(line for number, line in enumerate(lines) if str(number) not in numbers)


def prompts(data: bytes, label: str, field: str) -> bytes:
    """From one task a line to one prompt a line. A task's first input follows its text."""
    rows = []
    for task in map(json.loads, data.splitlines()):
        inputs = [instance["input"] for instance in task.get("instances", [])[:1]]
        text = "\n\n".join([task[field], *filter(None, inputs)])
        rows.append(_json({"src": label, "text": text}) + b"\n")
    return b"".join(rows)


def paragraphs(data: bytes) -> bytes:
    """The headings and paragraphs of an HTML page, one a line."""
    blocks = html.fromstring(data.decode()).iter("h1", "h2", "h3", "h4", "p")
    return "".join(f"{block.text}\n" for block in blocks).encode()


def normalize(data: bytes, form: str) -> bytes:
    return unicodedata.normalize(cast(Literal["NFC", "NFD"], form), data.decode()).encode()


def emoji(data: bytes) -> bytes:
    """Every sequence of Unicode's emoji-test.txt, eight a line."""
    lines = (line for line in data.decode().splitlines() if line and not line.startswith("#"))
    sequences = ("".join(chr(int(p, 16)) for p in line.split(";")[0].split()) for line in lines)
    return "".join(s + ("\n" if i % 8 == 7 else " ") for i, s in enumerate(sequences)).encode()


def vector_texts(data: bytes) -> bytes:
    """The inputs of llama.cpp's tokenizer tests, as JSON, one a line."""
    separator = "\n__ggml_vocab_test__\n"
    texts = data.decode().removesuffix(separator).split(separator)
    return b"".join(_json(text) + b"\n" for text in texts)


def vector_ids(data: bytes) -> bytes:
    """Their outputs, likewise."""
    return b"".join(_json([int(n) for n in line.split()]) + b"\n" for line in data.splitlines())


STEPS: dict[str, Callable[..., bytes]] = {
    "bytes": lambda data, span: data[_range(span)],
    "lines": lambda data, span: b"".join(data.splitlines(keepends=True)[_range(span)]),
    "from-base64": lambda data: base64.b64decode(data + b"==", altchars=b"-_"),
    "from-hex": lambda data: bytes.fromhex(data.decode().strip().removeprefix("0x")),
    "to-hex": lambda data: data.hex().encode(),
    "to-lf": lambda data: data.replace(b"\r\n", b"\n"),
    "to-xz": lambda data: lzma.compress(data, preset=0),
    "indent": lambda data: json.dumps(json.loads(data), indent=2).encode() + b"\n",
    "member": member,
    "without-lines": without_lines,
    "prompts": prompts,
    "paragraphs": paragraphs,
    "normalize": normalize,
    "emoji": emoji,
    "vector-texts": vector_texts,
    "vector-ids": vector_ids,
}
