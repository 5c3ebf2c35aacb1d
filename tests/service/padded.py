"""Talks to a pipeline in the wire format, with no gateway in between."""

from otro import SecretIds
from otro_protocol import wire


def completion(prompt, *, stops=(), biases=b"", grammar=b"", **fields):
    is_text = isinstance(prompt, str)
    padded = wire.pad(prompt.encode() if is_text else bytes(SecretIds.seal(prompt)))
    envelope = wire.Envelope(
        prompt_kind="text" if is_text else "ids",
        prompt_size=len(padded),
        prompt_ids=0 if is_text or "prompt_buckets" in fields else len(prompt),
        stops=len(stops),
        biases=len(biases) // wire.BIAS.size,
        grammar_size=len(grammar),
        **fields,
    )
    stops = tuple(stop.encode().ljust(32, wire.PADDING) for stop in stops)
    return wire.Request(envelope, padded, biases=biases, stops=stops, grammar=grammar)


async def ask(pipeline, request, ticket=None):
    """The head, and each choice's frames."""
    received = wire.Request.unpack(request.pack())
    first, *chunks = [chunk async for chunk in pipeline.answer(received, ticket)]
    head = wire.AnswerHead.unpack(first)
    assert {len(chunk) for chunk in chunks} == {head.frame_size}
    frames = [head.unpack_frame(chunk) for chunk in chunks]
    return head, [[f for f in frames if f.choice == n] for n in range(request.envelope.n)]


def texts(choices):
    return [b"".join(frame.text.rstrip(wire.PADDING) for frame in frames) for frames in choices]
