"""Reads the files beside a tokenizer.json, from which transformers adds tokens and names them."""

import codecs
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import from_json

from otro.errors import TokenizerNotFoundError, UnsupportedTokenizerError
from otro.tokenizer_file import LARGEST_FILE, AddedToken, TokenizerFile, read, validate

_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "config.json")
# In the order in which transformers numbers those that are new.
_USUAL_NAMES = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))

_END = "<|endoftext|>"
_QWEN = {"unk": _END, "eos": _END, "pad": _END}
CLASS_DEFAULTS = {
    "CohereTokenizer": {
        "unk": "<UNK>",
        "bos": "<BOS_TOKEN>",
        "eos": "<|END_OF_TURN_TOKEN|>",
        "pad": "<PAD>",
        "cls": "<CLS>",
        "sep": "<SEP>",
        "mask": "<MASK_TOKEN>",
    },
    "GemmaTokenizer": {name: f"<{name}>" for name in ("unk", "bos", "eos", "pad", "mask")},
    "GPT2Tokenizer": {"unk": _END, "bos": _END, "eos": _END},
    "GPTNeoXTokenizer": {"unk": _END, "bos": _END, "eos": _END, "pad": "<|padding|>"},
    "LlamaTokenizer": {"unk": "<unk>", "bos": "<s>", "eos": "</s>"},
    "Qwen2Tokenizer": _QWEN,
    "Qwen3_5Tokenizer": _QWEN,
}
# For a folder that names no class, the model types that imply one.
IMPLIED_BY = {
    "CohereTokenizer": ("cohere", "cohere2"),
    "GemmaTokenizer": ("gemma", "gemma2", "gemma3", "gemma3_text"),
    "GPT2Tokenizer": ("gpt2", "opt", "phi", "starcoder2"),
    "GPTNeoXTokenizer": ("gpt_neox", "olmoe"),
    "Qwen2Tokenizer": ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"),
    "Qwen3_5Tokenizer": ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
}


class _Token(BaseModel):
    content: str
    special: bool = False
    normalized: bool | None = None
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False

    def as_added(self, is_special: bool) -> AddedToken:
        special = self.special or is_special
        normalized = not special if self.normalized is None else self.normalized
        return AddedToken(**self.model_dump() | {"special": special, "normalized": normalized})


@dataclass(frozen=True)
class SavedTokenizer:
    file: TokenizerFile  # With the tokens that the other files add or change.
    named: dict[str, str]  # Such as `eos_token`.
    settings: dict[str, Any]  # tokenizer_config.json.

    def added_ids(self) -> dict[str, int]:
        vocab = self.file.model.vocab
        added = [token.content for token in self.file.added_tokens]
        new = enumerate((text for text in added if text not in vocab), len(vocab))
        return {text: vocab[text] for text in added if text in vocab} | {t: n for n, t in new}


def read_for(source: str | os.PathLike[str], path: Path) -> TokenizerFile:
    """`path` is the tokenizer.json that `source` led to. One that is named itself stands alone."""
    given = Path(source).expanduser()
    if given.is_file():
        return read(path)
    if not given.is_dir():
        _download_settings(str(source), commit=path.parent.name)
    return read_folder(path.parent).file


def read_folder(folder: Path) -> SavedTokenizer:
    file = read(folder / "tokenizer.json")
    settings, token_map, numbers, config = (_read(folder / name) for name in _FILES)
    try:
        return _merge(file, settings, token_map, numbers, _class_defaults(settings, config))
    except (AttributeError, TypeError, ValueError) as error:
        raise UnsupportedTokenizerError(f"its settings are damaged: {error}") from None


def _merge(
    file: TokenizerFile,
    settings: dict[str, Any],
    token_map: dict[str, Any],
    numbers: dict[str, Any],
    defaults: dict[str, str],
) -> SavedTokenizer:
    added = {token.content: token for token in file.added_tokens if token.content}
    # A class's default may be a token that the network has never had.
    known = {k: text for k, text in defaults.items() if text in added or text in file.model.vocab}
    # A table of added tokens replaces the two older files.
    has_table = "added_tokens_decoder" in settings
    named, unnamed = _special_tokens(known | settings, {} if has_table else token_map)
    names = {token.content for token in named.values()}
    if has_table:
        table = sorted(settings["added_tokens_decoder"].items(), key=lambda entry: int(entry[0]))
        listed = [validate(_Token, token, "added_tokens_decoder") for _, token in table]
    else:
        special = names | {token.content for token in unnamed}
        listed = [_Token(**token.model_dump()) for token in added.values()]
        later = sorted(numbers.keys() - added.keys(), key=numbers.__getitem__)
        listed += [_Token(content=text, special=text in special) for text in later]
    # A class with defaults builds its tokenizer anew, so it doesn't count the file's added tokens.
    seen = {token.content for token in listed} | (set() if defaults else added.keys())
    # transformers goes on skipping a token that was special in the file, whatever the table says.
    always_special = names | {text for text, token in added.items() if token.special}
    for token in *listed, *(t for t in (*named.values(), *unnamed) if t.content not in seen):
        if token.content:
            added[token.content] = token.as_added(token.content in always_special)
    return SavedTokenizer(
        file.model_copy(update={"added_tokens": list(added.values())}),
        {name: token.content for name, token in named.items()},
        settings,
    )


def _special_tokens(
    settings: dict[str, Any], token_map: dict[str, Any]
) -> tuple[dict[str, _Token], list[_Token]]:
    """Those that have a name, and the others."""
    given = dict.fromkeys(_USUAL_NAMES) | settings | token_map
    unnamed: list[Any] = []
    for file in settings, token_map:
        if isinstance(extra := file.get("extra_special_tokens") or [], dict):
            given |= extra
        else:
            unnamed += extra
        unnamed = unnamed or list(file.get("additional_special_tokens") or ())
    named = {
        name: _special_token(token, name)
        for name, token in given.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    return named, [_special_token(token, "extra_special_tokens") for token in unnamed]


def _special_token(token: Any, place: str) -> _Token:
    fields = {"content": token} if isinstance(token, str) else token
    return validate(_Token, fields | {"special": True}, place)


def _class_defaults(settings: dict[str, Any], config: dict[str, Any]) -> dict[str, str]:
    implied = (name for name, types in IMPLIED_BY.items() if config.get("model_type") in types)
    kind = settings.get("tokenizer_class") or config.get("tokenizer_class") or next(implied, "")
    defaults = CLASS_DEFAULTS.get(kind.removesuffix("Fast"), {})
    return {f"{name}_token": text for name, text in defaults.items()}


def _read(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    if path.stat().st_size > LARGEST_FILE:
        raise UnsupportedTokenizerError(f"{path.name} is larger than 256 MiB")
    try:
        content = from_json(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except (OSError, ValueError) as error:
        raise UnsupportedTokenizerError(f"{path.name} can't be read as JSON: {error}") from None
    if not isinstance(content, dict):
        raise UnsupportedTokenizerError(f"{path.name} does not hold a JSON object")
    return content


def _download_settings(model: str, commit: str) -> None:
    import httpx
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for name in _FILES:
        try:
            with suppress(EntryNotFoundError):
                hf_hub_download(model, name, revision=commit)
        except (OSError, httpx.HTTPError) as error:
            raise TokenizerNotFoundError(f"the Hub gave no {name} for {model}: {error}") from error
