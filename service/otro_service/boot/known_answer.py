"""A test of the whole path, from the tokenizer through the GPU and back.

An engine that misjudges CC mode has been seen to answer with garbage, and to report no error.
Any working language model continues a long repetition, so one question suits them all. And any
working embedding model puts a sentence closer to its near copy than to one on another subject.
"""

import numpy as np

from otro_base.errors import UnavailableError
from otro_protocol import wire
from otro_service.engines import only_embeds
from otro_service.inference.pipeline import Pipeline

ANSWER = " red green blue white"
PROMPT = ANSWER * 12
_MAX_TOKENS = 12
# Each has its near copy beside it.
SENTENCES = (
    *("The cat sleeps on the warm sofa.", "A cat sleeps on the warm sofa."),
    *("Interest rates rose again in March.", "Interest rates rose in March."),
    *("Boil the pasta in salted water.", "Boil your pasta in salted water."),
    *("She compiled the kernel from source.", "She compiled a kernel from source."),
)
_REMEDY = "The engine or the GPU computes wrongly, or the model is not {}."


async def check_known_answer(pipeline: Pipeline) -> None:
    await (_check_vectors if only_embeds(pipeline.engine) else _check_text)(pipeline)


async def _check_vectors(pipeline: Pipeline) -> None:
    inputs = [wire.pad(sentence.encode()) for sentence in SENTENCES]
    envelope = wire.Envelope(prompt_kind="text", prompt_size=len(inputs[0]), embed=len(inputs))
    request = wire.Request(envelope, b"".join(inputs))
    first, *frames, _ = [part async for part in pipeline.answer(request)]
    head = wire.AnswerHead.unpack(first)
    vectors = np.stack([np.frombuffer(head.unpack_frame(frame).text, "<f4") for frame in frames])
    nearest = None
    if np.isfinite(vectors).all():
        lengths = np.linalg.norm(vectors.astype(float), axis=1, keepdims=True)
        directions = vectors / lengths.clip(min=1e-30)
        nearest = (directions @ directions.T - 3 * np.eye(len(inputs))).argmax(1).tolist()
    if nearest != [place ^ 1 for place in range(len(inputs))]:
        raise UnavailableError(
            "the known-answer test gave vectors that don't pair its sentences up",
            _REMEDY.format("an embedding model"),
        )


async def _check_text(pipeline: Pipeline) -> None:
    prompt = wire.pad(PROMPT.encode())
    envelope = wire.Envelope(
        prompt_kind="text",
        prompt_size=len(prompt),
        max_tokens=_MAX_TOKENS,
        sampling=wire.Sampling(temperature=0, ignore_eos=True),
    )
    first, *frames = [part async for part in pipeline.answer(wire.Request(envelope, prompt))]
    head = wire.AnswerHead.unpack(first)
    text = b"".join(head.unpack_frame(frame).text for frame in frames).replace(wire.PADDING, b"")
    if not text.startswith(ANSWER.encode()):
        raise UnavailableError(
            f"the known-answer test gave {text.decode(errors='replace')!r}, not {ANSWER!r}",
            _REMEDY.format("a language model"),
        )
