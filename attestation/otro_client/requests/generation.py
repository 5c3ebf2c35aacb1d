"""How to answer, in no API's terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from otro_client.requests.lengths import HiddenLengths


@dataclass(frozen=True, repr=False)
class Defaults:
    """For every request through one gateway."""

    overlap: bool = True
    unsafe_structured_output: bool = False
    hide_lengths: HiddenLengths | None = None


@dataclass(frozen=True, repr=False)
class Generation:
    """The API has checked each value against the limits in `otro_protocol.wire`."""

    # The fields of `wire.Sampling` that the request sets. The others are the model's own.
    sampling: Mapping[str, Any] = field(default_factory=dict)
    n: int = 1
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # None for no logprobs at all.
    top_logprobs: int | None = None
    # The logprobs of the prompt's tokens too. Only then may `max_tokens` be 0.
    echo: bool = False
    cache_key: str | None = None
    # None for the gateway's default.
    hide_lengths: HiddenLengths | Literal[False] | None = None
    unsafe_structured_output: bool = False
