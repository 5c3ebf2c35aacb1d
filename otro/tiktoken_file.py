"""Makes a tokenizer.json of Kimi's tiktoken.model, without running the model's own Python."""

import ast
import base64
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json

from otro.errors import TokenizerNotFoundError, UnsupportedTokenizerError
from otro.tokenizer_file import LARGEST_FILE, validate

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# tiktoken and the reference read some expressions differently, but not this one.
KIMI_PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_RESERVED = 256
_LARGEST_CODE = 1 << 20
_LONGEST_TOKEN = 255
_PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
# GPT-2's alphabet numbers the other bytes from U+0100.
_ALPHABET = {byte: 256 + at for at, byte in enumerate(sorted({*range(256)} - _PRINTABLE))}


class _Named(BaseModel):
    content: str
    special: bool = True


class _Settings(BaseModel):
    added_tokens_decoder: dict[int, _Named]


def convert(folder: Path) -> dict[str, Any]:
    """The content of a tokenizer.json that gives the ids of the folder's tiktoken.model."""
    try:
        _check_code(_read(folder / "tokenization_kimi.py", _LARGEST_CODE))
        settings = from_json(_read(folder / "tokenizer_config.json").decode("utf-8-sig"))
        vocab = _vocabulary(_read(folder / "tiktoken.model"))
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError) as error:
        raise UnsupportedTokenizerError(f"cannot convert {folder}: {error}") from None
    named = validate(_Settings, settings, "tokenizer_config.json").added_tokens_decoder
    ids = range(len(vocab), len(vocab) + _RESERVED)
    added = {id_: named.get(id_, _Named(content=f"<|reserved_token_{id_}|>")) for id_ in ids}
    if len({token.content for token in added.values()} - vocab.keys() - {""}) < _RESERVED:
        raise UnsupportedTokenizerError(f"cannot convert {folder}: added tokens repeat others")

    # tiktoken joins any two neighbours that spell a token, the one of the lowest id first.
    cuts = ((token[:at], token[at:]) for token in vocab for at in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in vocab and right in vocab]
    flags = dict.fromkeys(("normalized", "lstrip", "rstrip", "single_word"), False)
    split = {"type": "Split", "pattern": {"Regex": KIMI_PATTERN}, "behavior": "Isolated"}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    stages = [split | {"invert": False}, to_bytes | {"use_regex": False}]
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": id_, **token.model_dump(), **flags} for id_, token in added.items()
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": stages},
        "decoder": to_bytes,
        "model": {"type": "BPE", "ignore_merges": True, "vocab": vocab, "merges": merges},
    }


def _read(path: Path, limit: int = LARGEST_FILE) -> bytes:
    if not path.is_file():
        raise TokenizerNotFoundError(f"there is no {path.name} in {path.parent}")
    if path.stat().st_size > limit:
        raise ValueError(f"{path.name} is larger than {limit >> 20} MiB")
    return path.read_bytes()


def _check_code(source: bytes) -> None:
    """The pattern and the number of added tokens are written only there."""
    values: dict[str, object] = {}
    for node in ast.walk(ast.parse(source, "tokenization_kimi.py")):
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(value)):
                values[name] = value
            case ast.Assign(
                [ast.Name("pat_str")], ast.Call(ast.Attribute(ast.Constant("|"), "join"), [parts])
            ):
                values["pat_str"] = "|".join(ast.literal_eval(parts))
    for name, known in ("pat_str", KIMI_PATTERN), ("num_reserved_special_tokens", _RESERVED):
        if values.get(name) != known:
            raise ValueError(f"{name} in tokenization_kimi.py is not Kimi K2's")


def _vocabulary(lines: bytes) -> dict[str, int]:
    """In the order of the ids."""
    vocab: dict[str, int] = {}
    for id_, line in enumerate(filter(bytes.strip, lines.splitlines())):
        match line.split():
            case [encoded, rank] if rank == b"%d" % id_:
                token = base64.b64decode(encoded, validate=True).decode("latin-1")
                spelling = token.translate(_ALPHABET)
                if len(token) <= _LONGEST_TOKEN and vocab.setdefault(spelling, id_) == id_:
                    continue
        raise ValueError(f"line {id_ + 1} of tiktoken.model is not a new token with the id {id_}")
    return vocab
