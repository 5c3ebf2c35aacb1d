"""Pads the inputs of an embedding model, and packs those of one size into one request."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from otro_client.requests.padding import prompt_bytes
from otro_protocol import wire


@dataclass(frozen=True, repr=False)
class Packed:
    request: wire.Request
    # Where its inputs stand among all.
    places: Sequence[int]


def pack_inputs(inputs: Sequence[str] | Sequence[list[int]], truncate_to: int) -> Iterator[Packed]:
    padded = [wire.pad(prompt_bytes(each)[1]) for each in inputs]
    by_size = defaultdict(list)
    for place, each in enumerate(padded):
        by_size[len(each)].append(place)
    for size, places in sorted(by_size.items()):
        most = max(1, min(wire.MAX_INPUTS, wire.MAX_INPUTS_BYTES // size))
        for start in range(0, len(places), most):
            chosen = places[start : start + most]
            envelope = wire.Envelope(
                prompt_kind="text" if isinstance(inputs[0], str) else "ids",
                prompt_size=size,
                embed=len(chosen),
                truncate_to=truncate_to,
            )
            yield Packed(wire.Request(envelope, b"".join(padded[n] for n in chosen)), chosen)
