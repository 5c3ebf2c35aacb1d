"""Recognises the stages of a tokenizer.json by their parts, and refuses any that we can't run."""

import json
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Annotated, NoReturn

from pydantic import BaseModel, Field

from otro import pattern_characters, pattern_syntax
from otro.errors import UnsupportedTokenizerError
from otro.pattern_passes import MERGES, Split
from otro.tokenizer_file import Part, TokenizerFile, validate
from otro.unicode import unicode_tables

MOST_SPLITS = 16
MARKER = "\u2581"
BYTE_LEVEL_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


# These two mirror native/model/spec.h.
class Prefix(IntEnum):
    NONE = 0
    BY_NORMALIZER = 1
    IF_MISSING = 2
    FIRST_IF_MISSING = 3


class Fold(IntEnum):
    NONE = 0
    BY_NORMALIZER = 1
    BY_PRE_TOKENIZER = 2


@dataclass
class Stages:
    nfc: bool = False
    prefix: Prefix = Prefix.NONE
    fold: Fold = Fold.NONE
    splits: list[Split] = field(default_factory=list)
    split_at_spaces: bool = False
    strip_leading_space: bool = False
    ids_before: list[int] = field(default_factory=list)
    ids_after: list[int] = field(default_factory=list)


class SpecialIds(BaseModel):
    ids: list[Annotated[int, Field(ge=0, lt=1 << 32)]]


class Template(BaseModel):
    single: list[Part]
    special_tokens: dict[str, SpecialIds]


def recognise(file: TokenizerFile) -> Stages:
    stages = Stages()
    _normalizer(stages, _flatten(file.normalizer, "normalizers"))
    pre_tokenizers = _flatten(file.pre_tokenizer, "pretokenizers")
    decoders = _flatten(file.decoder, "decoders")
    if any(part.get("type") == "ByteLevel" for part in pre_tokenizers):
        _byte_level(stages, pre_tokenizers, decoders)
    else:
        _sentencepiece(stages, pre_tokenizers, decoders)
    _model(stages, file)
    for part in _flatten(file.post_processor, "processors"):
        _post_processor(stages, part)
    return stages


def _refuse(stage: str, parts: object) -> NoReturn:
    raise UnsupportedTokenizerError(f"{stage} {json.dumps(parts or None)[:600]}")


def _flatten(part: object, key: str) -> list[Part]:
    match part:
        case None:
            return []
        case {"type": "Sequence"} if isinstance(part, dict) and isinstance(part.get(key), list):
            return [leaf for child in part[key] for leaf in _flatten(child, key)]
        case dict():
            return [part]
    _refuse(key, part)


def _normalizer(stages: Stages, parts: list[Part]) -> None:
    fold = {"type": "Replace", "pattern": {"String": " "}, "content": MARKER}
    prepend = {"type": "Prepend", "prepend": MARKER}
    if parts == [{"type": "NFC"}]:
        stages.nfc = True
    elif parts in ([fold], [prepend, fold], [fold, prepend]):
        stages.fold = Fold.BY_NORMALIZER
        stages.prefix = Prefix.BY_NORMALIZER if prepend in parts else Prefix.NONE
    elif parts:
        _refuse("normalizer", parts)


def _byte_level(stages: Stages, parts: list[Part], decoders: list[Part]) -> None:
    *before, last = parts
    if last.get("type") != "ByteLevel" or stages.fold:
        _refuse("pre_tokenizer", parts)
    prefix, use_regex = last.get("add_prefix_space"), last.get("use_regex", True)
    if not (isinstance(prefix, bool) and isinstance(use_regex, bool) and (before or use_regex)):
        _refuse("pre_tokenizer", parts)
    if prefix and (before or stages.nfc):
        _refuse("pre_tokenizer with add_prefix_space after another stage:", parts)
    if len(before) + use_regex > MOST_SPLITS:
        raise UnsupportedTokenizerError(f"pre_tokenizer with more than {MOST_SPLITS} splits")
    stages.prefix = Prefix.IF_MISSING if prefix else Prefix.NONE
    stages.splits = [_split(part) for part in before]
    if use_regex:
        stages.splits.append(Split(pattern_syntax.parse(BYTE_LEVEL_PATTERN)))
    if [part.get("type") for part in decoders] != ["ByteLevel"]:
        _refuse("decoder", decoders)


def _split(part: Part) -> Split:
    match part:
        case {"type": "Digits", "individual_digits": bool(individual)}:
            bounds = unicode_tables()["numerics"]
            digit = pattern_characters.of_ranges(zip(bounds[::2], bounds[1::2], strict=True))
            return Split(digit, "Isolated" if individual else "Contiguous")
        case {"type": "Split", "behavior": str(behaviour), "invert": bool(invert)} if (
            behaviour in MERGES
        ):
            try:
                match part.get("pattern"):
                    case {"Regex": str(expression)}:
                        return Split(pattern_syntax.parse(expression), behaviour, invert)
                    case {"String": str(text)}:
                        return Split(pattern_syntax.literal(text), behaviour, invert)
            except UnsupportedTokenizerError as error:
                _refuse(f"pre_tokenizer with {error}, in", part)
    _refuse("pre_tokenizer", part)


def _sentencepiece(stages: Stages, parts: list[Part], decoders: list[Part]) -> None:
    match parts:
        # After the normalizer there is no space left to split at.
        case [] | [{"type": "Split", "pattern": {"String": " "}, "invert": False}] if stages.fold:
            pass
        case [{"type": "Metaspace", "replacement": "\u2581"} as part] if not (
            stages.fold or stages.nfc
        ):
            stages.fold = Fold.BY_PRE_TOKENIZER
            stages.split_at_spaces = part.get("split") is not False
            match part.get("prepend_scheme", "always"), part.get("add_prefix_space") is False:
                case "never", _:
                    pass
                case "always", False:
                    stages.prefix = Prefix.IF_MISSING
                case "first", False:
                    stages.prefix = Prefix.FIRST_IF_MISSING
                case _:
                    _refuse("pre_tokenizer", parts)
        case _:
            _refuse("pre_tokenizer", parts)

    unfold = {"type": "Replace", "pattern": {"String": MARKER}, "content": " "}
    usual = [unfold, {"type": "ByteFallback"}, {"type": "Fuse"}]
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    if decoders not in (usual, [*usual, strip]):
        _refuse("decoder", decoders)
    stages.strip_leading_space = strip in decoders


def _model(stages: Stages, file: TokenizerFile) -> None:
    model = file.model
    unsupported = ["dropout", "continuing_subword_prefix", "end_of_word_suffix"]
    if stages.fold:
        unsupported.append("ignore_merges")
        if not model.byte_fallback:
            raise UnsupportedTokenizerError("model without byte_fallback or a byte-level alphabet")
    elif sum(len(token) == 1 and token < "\u0144" for token in model.vocab) < 256:
        # These would stand in for the bytes that have no token; we can only drop such bytes.
        unsupported += ["unk_token", "byte_fallback"]
    for option in unsupported:
        if getattr(model, option):
            _refuse(f"model option {option} =", getattr(model, option))
    for token in file.added_tokens:
        if token.single_word:
            _refuse("single_word on the added token", token.content)


def _post_processor(stages: Stages, part: Part) -> None:
    before: list[int] = []
    after: list[int] | None = None
    match part:
        case {"type": "ByteLevel"}:
            return
        case {"type": "RobertaProcessing" | "BertProcessing", "cls": [_, first], "sep": [_, last]}:
            *before, last = validate(SpecialIds, {"ids": [first, last]}, "post_processor").ids
            after = [last]
        case {"type": "TemplateProcessing"}:
            template = validate(Template, part, "post_processor")
            for piece in template.single:
                match piece:
                    case {"Sequence": {"id": "A"}} if after is None:
                        after = []
                    case {"SpecialToken": {"id": str(name)}} if name in template.special_tokens:
                        (before if after is None else after).extend(
                            template.special_tokens[name].ids
                        )
                    case _:
                        _refuse("post_processor", part)
    if after is None:
        _refuse("post_processor", part)
    stages.ids_before[:0] = before
    stages.ids_after += after
