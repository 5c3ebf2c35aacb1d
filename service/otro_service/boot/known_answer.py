"""A test of the whole path, from the tokenizer through the GPU and back.

An engine that misjudges CC mode has been seen to answer with garbage, and to report no error.
Any working language model continues a long repetition, so one question suits them all.
"""

from otro_base.errors import UnavailableError
from otro_protocol import wire
from otro_service.inference.pipeline import Pipeline

ANSWER = " red green blue white"
PROMPT = ANSWER * 12
_MAX_TOKENS = 12


async def check_known_answer(pipeline: Pipeline) -> None:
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
            "The engine or the GPU computes wrongly, or the model is not a language model.",
        )
