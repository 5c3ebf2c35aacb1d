"""Pads a prompt and all that goes with it, so that only sizes show."""

import hashlib
import json
import struct
from collections.abc import Mapping
from typing import Any, Literal

from otro_client.requests.generation import Defaults, Generation
from otro_client.templates.template import Rendering
from otro_protocol import wire
from otro_protocol.wire import ApiError, ModelCard

Prompt = Rendering | str | list[int]


def pad_request(
    prompt: Prompt,
    generation: Generation,
    card: ModelCard,
    defaults: Defaults,
    unsafe_schema: Mapping[str, Any] | None = None,
) -> wire.Request:
    kind, data = _prompt_bytes(prompt)
    padded = wire.pad(data)
    control = prompt.bitmap(len(padded)) if isinstance(prompt, Rendering) else b""

    stops = [stop.encode() for stop in generation.stop]
    stop_size: Literal[32, 256] = 32 if all(len(stop) <= 32 for stop in stops) else 256
    biases = [wire.BIAS.pack(id_, bias) for id_, bias in generation.logit_bias.items()]
    schema = b"" if unsafe_schema is None else wire.pad(json.dumps(unsafe_schema).encode())
    if len(schema) > wire.MAX_SCHEMA_BYTES:
        raise ApiError(f"The JSON schema is larger than {wire.MAX_SCHEMA_BYTES:,} bytes.")
    cache_key = generation.cache_key
    lengths = generation.hide_lengths or defaults.hide_lengths

    envelope = wire.Envelope(
        prompt_kind=kind,
        prompt_size=len(padded),
        prompt_ids=len(data) // 4 if kind == "ids" else 0,
        stops=len(stops),
        stop_size=stop_size,
        biases=len(biases),
        unsafe_schema_size=len(schema),
        n=generation.n,
        max_tokens=generation.max_tokens,
        top_logprobs=generation.top_logprobs,
        cache_key=hashlib.sha256(cache_key.encode()).hexdigest() if cache_key else None,
        overlap=defaults.overlap,
        sampling=card.sampling.model_copy(update=generation.sampling),
        answer_buckets=lengths.answer_buckets if lengths else None,
    )
    padded_stops = tuple(stop.ljust(stop_size, wire.PADDING) for stop in stops)
    return wire.Request(envelope, padded, control, b"".join(biases), schema, padded_stops)


def _prompt_bytes(prompt: Prompt) -> tuple[Literal["chat", "text", "ids"], bytes]:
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
