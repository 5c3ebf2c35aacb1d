"""Finds and parses a tokenizer.json."""

import codecs
import os
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError
from pydantic_core import from_json

from otro.errors import TokenizerNotFoundError, UnsupportedTokenizerError

LARGEST_FILE = 256 << 20

Part = dict[str, Any]
Parsed = TypeVar("Parsed", bound=BaseModel)


class Bpe(BaseModel):
    vocab: Annotated[dict[str, Annotated[int, Field(ge=0, lt=1 << 32)]], Field(fail_fast=True)]
    merges: Annotated[
        Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[tuple[str, str]], Field(fail_fast=True)],
        Field(union_mode="left_to_right"),
    ]
    dropout: float | None = None
    unk_token: str | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    byte_fallback: bool | None = None
    ignore_merges: bool | None = None


class AddedToken(BaseModel):
    content: str
    special: bool
    normalized: bool
    lstrip: bool
    rstrip: bool
    single_word: bool


class Truncation(BaseModel):
    max_length: NonNegativeInt
    direction: Literal["Left", "Right"] = "Right"


class Padding(BaseModel):
    strategy: Literal["BatchLongest"] | dict[Literal["Fixed"], Annotated[int, Field(le=1 << 24)]]
    direction: Literal["Left", "Right"]
    pad_to_multiple_of: Annotated[int, Field(ge=0, le=1 << 24)] | None = None
    pad_id: NonNegativeInt


class TokenizerFile(BaseModel):
    model: Bpe
    added_tokens: list[AddedToken] = []
    normalizer: Part | None = None
    pre_tokenizer: Part | None = None
    post_processor: Part | None = None
    decoder: Part | None = None
    truncation: Truncation | None = None
    padding: Padding | None = None


def locate(source: str | os.PathLike[str], revision: str | None) -> Path:
    """The tokenizer.json that `source` names: the file, its folder or a Hub id."""
    path = Path(source).expanduser()
    if path.exists() or not isinstance(source, str) or source.startswith(("/", ".", "~")):
        file = path if path.is_file() else path / "tokenizer.json"
        if not file.is_file():
            advice = "; `otro convert-tokenizer` makes one" * (path / "tiktoken.model").exists()
            raise TokenizerNotFoundError(f"there is no tokenizer.json in {path}{advice}")
        return file

    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, "tokenizer.json", revision=revision))
    except Exception as error:
        raise TokenizerNotFoundError(
            f"{source!r} is not a folder, and the Hub gave no tokenizer.json for it: {error}"
        ) from error


def validate(kind: type[Parsed], content: object, where: str = "") -> Parsed:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, filter(None, (where, *first["loc"])))) or "the top level"
        raise UnsupportedTokenizerError(f"it is damaged at {place}: {first['msg']}") from None


def read(path: Path) -> TokenizerFile:
    if path.stat().st_size > LARGEST_FILE:
        raise UnsupportedTokenizerError("it is larger than 256 MiB")
    try:
        content = from_json(path.read_bytes().removeprefix(codecs.BOM_UTF8), cache_strings=False)
    except ValueError as error:
        raise UnsupportedTokenizerError(f"it is not valid JSON: {error}") from None
    match content:
        case {"model": {"type": kind}} if kind != "BPE":
            raise UnsupportedTokenizerError(f"model {kind} (only BPE is supported)")
    return validate(TokenizerFile, content)
