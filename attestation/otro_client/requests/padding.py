"""Pads a prompt and all that goes with it, so that only sizes show."""

import hashlib
import json
import logging
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

from otro_client.replies.controls import MARK
from otro_client.requests.errors import lacking, unsupported
from otro_client.requests.generation import Defaults, Generation
from otro_client.requests.lengths import HiddenLengths
from otro_client.templates.template import Rendering
from otro_protocol import wire
from otro_protocol.features import Feature
from otro_protocol.wire import ApiError, ModelCard

Prompt = Rendering | str | list[int]

log = logging.getLogger("otro")


@dataclass(frozen=True, repr=False)
class Constraint:
    """A padded table, or a schema for the engine's own grammar, or neither."""

    table: bytes = b""
    unsafe_schema: Mapping[str, Any] | None = None


class Padding:
    def __init__(self, card: ModelCard, defaults: Defaults, control_names: re.Pattern[str]) -> None:
        self._card, self._defaults, self._control_names = card, defaults, control_names

    def request(
        self, prompt: Prompt, generation: Generation, constraint: Constraint, reads_controls: bool
    ) -> wire.Request:
        lengths = self._lengths(generation, constraint)
        hides_prompt = bool(lengths and lengths.prompt_buckets)
        kind, data = prompt_bytes(prompt)
        padded = _pad(data, lengths)
        control = prompt.bitmap(len(padded)) if isinstance(prompt, Rendering) else b""
        self._check_limits(generation, constraint)

        stops_at_controls = any(map(self._control_names.search, generation.stop))
        wants_marks = reads_controls or stops_at_controls or bool(constraint.table)
        marks = wants_marks and Feature.CONTROL_MARKS in self._card.features
        stops = self._stops(generation.stop, marks)
        stop_size: Literal[32, 256] = 32 if all(len(stop) <= 32 for stop in stops) else 256
        biases, hides_biases = self._biases(generation.logit_bias)
        schema = _unsafe_schema(constraint)
        # The cache would show how long a prompt is, and it is only a hint.
        cache_key = None if hides_prompt else generation.cache_key
        sampling = self._card.sampling.model_copy(update=generation.sampling)
        if constraint.table and sampling.ignore_eos:
            raise ApiError("Structured output needs the end token.", param="ignore_eos")

        envelope = wire.Envelope(
            prompt_kind=kind,
            prompt_size=len(padded),
            prompt_ids=len(data) // 4 if kind == "ids" and not hides_prompt else 0,
            stops=len(stops),
            stop_size=stop_size,
            biases=len(biases) // wire.BIAS.size,
            unsafe_schema_size=len(schema),
            n=generation.n,
            max_tokens=generation.max_tokens,
            top_logprobs=generation.top_logprobs,
            cache_key=hashlib.sha256(cache_key.encode()).hexdigest() if cache_key else None,
            overlap=self._defaults.overlap and not hides_prompt and not generation.echo,
            sampling=sampling,
            grammar_size=len(constraint.table),
            mark_controls=marks,
            hide_biases=hides_biases,
            answer_buckets=lengths.answer_buckets if lengths else None,
            prompt_buckets=lengths.prompt_buckets if lengths else None,
            min_tokens=generation.min_tokens,
            echo=generation.echo,
        )
        padded_stops = tuple(stop.ljust(stop_size, wire.PADDING) for stop in stops)
        return wire.Request(
            envelope, padded, control, biases, schema, padded_stops, constraint.table
        )

    def to_tokenize(
        self, prompt: Rendering | str, generation: Generation, add_special_tokens: bool
    ) -> wire.Request:
        """No engine is involved, so any guest that tokenizes can hide the count."""
        if Feature.TOKENIZE not in self._card.features:
            raise lacking("give a prompt's tokens", "prompt")
        lengths = chosen_lengths(generation.hide_lengths, self._defaults)
        padded = _pad(prompt_bytes(prompt)[1], lengths)
        if isinstance(prompt, Rendering):
            control = prompt.bitmap(len(padded))
        else:
            # A chat in which every control token acts is a text without the start token.
            control = b"" if add_special_tokens else b"\xff" * (len(padded) // 8)
        envelope = wire.Envelope(
            prompt_kind="chat" if control else "text",
            prompt_size=len(padded),
            tokenize=(lengths and lengths.prompt_buckets) or wire.Buckets(),
        )
        return wire.Request(envelope, padded, control)

    def _check_limits(self, generation: Generation, constraint: Constraint) -> None:
        least, most = generation.min_tokens, generation.max_tokens
        if most is not None and least > most:
            raise ApiError("'min_tokens' is above 'max_tokens'.", param="min_tokens")
        if least and (constraint.table or constraint.unsafe_schema is not None):
            message = (
                "'min_tokens' can't go with a schema, a forced call or a strict tool, since a "
                "grammar may allow nothing but the end."
            )
            raise unsupported("min_tokens", message)
        if least and Feature.MIN_TOKENS not in self._card.features:
            raise lacking("keep an answer from ending", "min_tokens")
        if generation.echo and Feature.ECHO not in self._card.features:
            raise lacking("give the tokens of a prompt with their logprobs", "echo")

    def _lengths(self, generation: Generation, constraint: Constraint) -> HiddenLengths | None:
        def refusal(message: str) -> ApiError:
            return ApiError(message, param="hide_lengths")

        if not (lengths := chosen_lengths(generation.hide_lengths, self._defaults)):
            return None
        if constraint.unsafe_schema is not None:
            raise refusal("This schema needs the unsafe grammar, which shows the host the answer.")
        if lengths.answer == "fixed" and generation.max_tokens is None:
            raise refusal("An answer of a fixed length needs a limit on its tokens.")
        offered = self._card.features
        if Feature.HIDDEN_ANSWER_LENGTH not in offered:
            raise lacking("hide lengths", "hide_lengths")
        if lengths.prompt_buckets and Feature.HIDDEN_PROMPT_LENGTH not in offered:
            raise ApiError(
                "No prompt was sent. With this model the guest can hide only the answer's length. "
                'To accept that, set "hide_lengths" to {"prompt": "exact"}.',
                status=501,
                code="unsupported_by_guest",
                param="hide_lengths",
            )
        return lengths

    def _stops(self, stops: tuple[str, ...], marks: bool) -> list[bytes]:
        """A name at the start of one matches the control token too. Elsewhere it needs its mark."""

        def marked(stop: str) -> str:
            return self._control_names.sub(lambda name: MARK + name[0], stop).removeprefix(MARK)

        spelled = [*stops, *(marked(stop) for stop in stops if marks and marked(stop) != stop)]
        encoded = [stop.encode(errors="surrogateescape") for stop in spelled]
        if len(encoded) > wire.MAX_STOPS or any(len(s) > wire.MAX_STOP_BYTES for s in encoded):
            message = (
                "The stop strings are too many or too long: one with a control token inside it "
                "counts twice, and a byte more for each such token."
            )
            raise ApiError(message, param="stop")
        return encoded

    def _biases(self, biases: Mapping[int, float]) -> tuple[bytes, bool]:
        if biases and Feature.HIDDEN_BIASES in self._card.features:
            return wire.pad_biases(biases), True
        if biases:
            _warn_of_biases()
        return b"".join(wire.BIAS.pack(*bias) for bias in biases.items()), False


def chosen_lengths(
    asked: HiddenLengths | Literal[False] | None, defaults: Defaults
) -> HiddenLengths | None:
    if asked is False and defaults.hide_lengths:
        message = "This gateway hides lengths for all requests, and one cannot opt out."
        raise ApiError(message, param="hide_lengths")
    return asked or defaults.hide_lengths


def _pad(data: bytes, lengths: HiddenLengths | None) -> bytes:
    return data.ljust(lengths.prompt_size(len(data)), wire.PADDING) if lengths else wire.pad(data)


@cache
def _warn_of_biases() -> None:
    """That is among the public values of such a release, which the tenant has approved."""
    log.warning("This guest's release shows the host the ids of logit_bias.")


def _unsafe_schema(constraint: Constraint) -> bytes:
    if constraint.unsafe_schema is None:
        return b""
    if (
        len(schema := wire.pad(json.dumps(constraint.unsafe_schema).encode()))
        > wire.MAX_SCHEMA_BYTES
    ):
        raise ApiError(f"The JSON schema is larger than {wire.MAX_SCHEMA_BYTES:,} bytes.")
    return schema


def prompt_bytes(prompt: Prompt) -> tuple[Literal["chat", "text", "ids"], bytes]:
    kind: Literal["chat", "text", "ids"]
    if isinstance(prompt, Rendering):
        kind, data = "chat", prompt.text.encode()
    elif isinstance(prompt, str):
        kind, data = "text", prompt.encode()
    else:
        kind, data = "ids", struct.pack(f"<{len(prompt)}I", *prompt)
    if len(data) > wire.MAX_PROMPT_BYTES:
        message = f"The prompt is larger than {wire.MAX_PROMPT_BYTES:,} bytes."
        raise ApiError(message, code="context_length_exceeded")
    return kind, data
