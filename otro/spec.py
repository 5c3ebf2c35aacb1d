"""Describes a tokenizer to the core, in the message that native/model/spec.cpp reads."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import cast

from tokenizers.normalizers import NFC

from otro.errors import UnsupportedTokenizerError
from otro.pattern_machines import compile_splits
from otro.stages import MARKER, Fold, Prefix, Stages
from otro.tokenizer_file import AddedToken, Bpe, TokenizerFile
from otro.unicode import unicode_tables

# The work that a request may spend on unbreakable runs, as a power of two: see docs/tokenizer.md.
RUN_BUDGET_BITS = 33
UNICODE_TABLES = ("combining", "decompositions", "compositions")


def describe(file: TokenizerFile, stages: Stages) -> bytes:
    vocab = file.model.vocab
    added = _number_added_tokens(file)
    unicode = unicode_tables()
    choices = (
        stages.prefix,
        stages.fold,
        stages.nfc,
        stages.split_at_spaces,
        bool(file.model.ignore_merges),
        stages.strip_leading_space,
        RUN_BUDGET_BITS,
    )
    fields = [
        _strings(vocab),
        _words(vocab.values()),
        _merges(file.model),
        _strings(_as_matched(token, stages) for token in added.values()),
        _words(added),
        _words(flag for token in added.values() for flag in _flags(token, stages)),
        _words(stages.ids_before),
        _words(stages.ids_after),
        *_pre_tokenizer(stages),
        *(_words([choice]) for choice in choices),
        *(_words(unicode[name]) for name in UNICODE_TABLES),
    ]
    return b"".join(part for field in fields for part in (_words([len(field)]), field))


def _pre_tokenizer(stages: Stages) -> Iterator[bytes]:
    try:
        symbols, machines = compile_splits(stages.splits) if stages.splits else ({}, [])
    except UnsupportedTokenizerError as error:
        raise UnsupportedTokenizerError(f"pre_tokenizer with {error}") from None
    yield from (_words(chain.from_iterable(symbols.items())), _words([len(machines)]))
    for leftwards, states, outputs in machines:
        yield from (_words([leftwards]), _words([len(states[0])]))
        yield from (bytes(chain.from_iterable(table)) for table in (states, outputs))


def _words(values: Iterable[int]) -> bytes:
    return array("I", values).tobytes()


def _strings(strings: Iterable[str]) -> bytes:
    """Each ends in the byte 0xFF, which is what U+DCFF escapes to."""
    return "\udcff".join(chain(strings, [""])).encode(errors="surrogateescape")


def _merges(model: Bpe) -> bytes:
    if model.merges and isinstance(model.merges[0], tuple):
        return _strings(chain.from_iterable(model.merges))
    lines = [line for line in cast(list[str], model.merges) if not line.startswith("#version")]
    for number, line in enumerate(lines, 1):
        if line.count(" ") != 1:
            raise UnsupportedTokenizerError(f"it is damaged: merge {number} is not two tokens")
    return _strings(lines).replace(b" ", b"\xff")


def _number_added_tokens(file: TokenizerFile) -> dict[int, AddedToken]:
    """Like the reference, ignores the ids in the file: new tokens follow the vocabulary."""
    vocab = file.model.vocab
    new: dict[str, int] = {}
    numbered = {}
    for token in file.added_tokens:
        if token.content in vocab:
            numbered[vocab[token.content]] = token
        elif token.content:
            numbered[new.setdefault(token.content, len(vocab) + len(new))] = token
    return {number: token for number, token in numbered.items() if token.content}


def _flags(token: AddedToken, stages: Stages) -> tuple[bool, ...]:
    """The reference's decoder fails to skip a special token that normalizing has changed."""
    skipped = token.special and _as_matched(token, stages) == token.content
    return token.special, skipped, token.normalized, token.lstrip, token.rstrip


def _as_matched(token: AddedToken, stages: Stages) -> str:
    """A token that matches normalized text is normalized itself."""
    if token.normalized and stages.nfc:
        return str(NFC().normalize_str(token.content))
    if token.normalized and stages.fold is Fold.BY_NORMALIZER:
        prefix = MARKER if stages.prefix is Prefix.BY_NORMALIZER else ""
        return prefix + token.content.replace(" ", MARKER)
    return token.content
