"""The service with and without the oblivious tokenizer, and prompts to time it on."""

import statistics
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from time import perf_counter
from typing import cast

import httpx
import tokenizers
from tokenizers.decoders import DecodeStream

from benchmarks.inputs import tokenizer_folders
from otro import SecretIds, SecretText, Tokenizer
from otro_protocol import wire
from otro_protocol.http.server import listen
from otro_service.engines import Engine
from otro_service.inference.pipeline import Pipeline
from otro_service.inference.prefill import Overlap, Prefill
from otro_service.local.unattested import serving_both_halves
from otro_service.model import ServedModel, read_model

CONTEXT = 40960
FRAME_BYTES = 256


def models(*families: str) -> Iterator[ServedModel]:
    """Each family's tokenizer, as a model without weights."""
    for family, folder in tokenizer_folders(*families):
        yield read_model(folder, family, CONTEXT)


class Passages:
    """Cuts a text into prompts of a given number of tokens."""

    def __init__(self, model: ServedModel, text: str) -> None:
        reference = tokenizers.Tokenizer.from_file(str(model.folder / "tokenizer.json"))
        self._text = text
        self._starts = [
            start for start, _ in reference.encode(text, add_special_tokens=False).offsets
        ]

    def spread(self, tokens: int, count: int) -> list[str]:
        stride = (len(self._starts) - tokens - 1) // count
        firsts = (index * stride for index in range(count))
        return [self._text[self._starts[at] : self._starts[at + tokens]] for at in firsts]


class Unprotected:
    """`tokenizers` at its fastest, behind the calls that the service makes of its tokenizer."""

    token_size = 0

    def __init__(self, model: ServedModel) -> None:
        self._reference = tokenizers.Tokenizer.from_file(str(model.folder / "tokenizer.json"))

    def encode_secret(self, text: SecretText, special: bool, on_cost: object) -> SecretIds:
        # Unlike `encode`, this skips the offsets and releases the GIL.
        (encoding,) = self._reference.encode_batch_fast(
            [wire.unpad(text.padded)], add_special_tokens=special
        )
        return SecretIds.seal(encoding.ids)

    def decode_stream(self, **_: object) -> "_UnprotectedStream":
        return _UnprotectedStream(self._reference)


class _UnprotectedStream:
    frame_size = FRAME_BYTES
    stopped = False

    def __init__(self, reference: tokenizers.Tokenizer) -> None:
        self._reference, self._stream = reference, DecodeStream(skip_special_tokens=True)

    def step(self, ids: SecretIds) -> bytes:
        text: str = self._stream.step(self._reference, ids.reveal()[0]) or ""
        return text.encode().ljust(FRAME_BYTES, wire.PADDING)

    def finish(self) -> bytes:
        return wire.PADDING * FRAME_BYTES


@dataclass(frozen=True)
class Service:
    client: httpx.AsyncClient
    prefill: Prefill

    async def first_token_seconds(self, prompt: str) -> float:
        """As an OpenAI client sees it, through the gateway and the guest."""
        body = {"prompt": prompt, "max_tokens": 1, "temperature": 0, "stream": True}
        request = self.client.build_request("POST", "/v1/completions", json=body)
        started = perf_counter()
        response = await self.client.send(request, stream=True)
        events = [(perf_counter(), line) async for line in response.aiter_lines() if line]
        if events[-1][1] != "data: [DONE]" or '"choices"' not in events[0][1]:
            raise RuntimeError(f"The service failed: {events[-1][1]}")
        return events[0][0] - started


@asynccontextmanager
async def service(
    model: ServedModel, tokenizer: Tokenizer | Unprotected, engine: Engine, overlap: Overlap | None
) -> AsyncIterator[Service]:
    tokenizer = cast(Tokenizer, tokenizer)
    prefill = Prefill(tokenizer, engine, model.card.context_length, overlap)
    with closing(Pipeline(model, tokenizer, engine, prefill)) as pipeline:
        async with (
            serving_both_halves(pipeline, listen()) as url,
            httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as client,
        ):
            yield Service(client, prefill)


@dataclass(frozen=True)
class Comparison:
    """Medians over the prompts."""

    unprotected_seconds: float
    overhead: float
    waiting_share: float

    def __str__(self) -> str:
        return (
            f"{self.unprotected_seconds * 1e3:8.1f} ms  {self.overhead:+6.1%}  "
            f"waiting {self.waiting_share:5.1%}"
        )


async def compare(
    protected: Service, unprotected: Service, tokenizer: Tokenizer, prompts: Sequence[str]
) -> Comparison:
    """Sends each prompt to both, in alternating order, with the pool warm and the engine idle."""
    rows = []
    for turn, prompt in enumerate(prompts):
        waited_before, seconds = protected.prefill.waited_seconds, {}
        for side in (protected, unprotected)[:: -1 if turn % 2 else 1]:
            tokenizer.wait_ready()
            seconds[side] = await side.first_token_seconds(prompt)
        ours, theirs = seconds[protected], seconds[unprotected]
        waited = protected.prefill.waited_seconds - waited_before
        rows.append((theirs, ours / theirs - 1, waited / ours))
    return Comparison(*map(statistics.median, zip(*rows, strict=True)))
