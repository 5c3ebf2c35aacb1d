"""Turns the scores of a prompt into frames, which come before those of any choice."""

import asyncio
from collections.abc import AsyncGenerator
from functools import partial

from otro import SecretIds, Tokenizer
from otro.secret import ID_BYTES
from otro_protocol import wire
from otro_protocol.wire import Frame, FrameKind
from otro_service.engines import Job, Step
from otro_service.inference.batched import Batched
from otro_service.tenancy.quotas import Ticket

_TOKENS_A_CALL = 16  # Other tenants' answers are decoded in between.


class Echo:
    """One for a request. Its first choice scores the prompt, and the others wait for that."""

    def __init__(self, tokenizer: Tokenizer, ticket: Ticket, decoding: Batched) -> None:
        self._tokenizer, self._ticket, self._decoding = tokenizer, ticket, decoding
        self._sent = asyncio.Event()
        self._first_step: Step | None = None

    async def frames(
        self, choice: int, job: Job, steps: AsyncGenerator[Step], blank: bytes
    ) -> AsyncGenerator[Frame]:
        if choice:
            await self._sent.wait()
            return
        self._first_step = step = await anext(steps, None)
        width = 1 + (job.top_logprobs or 0)
        scores = step.prompt_scores if step else None
        if not scores or len(scores.candidates) != width * (len(job.prompt) - 1):
            raise wire.engine_failed()
        # Nothing predicts the first token, so its row holds only its spelling.
        ids = SecretIds(bytes(job.prompt[:1]) * width) + scores.candidates
        logprobs = bytes(ID_BYTES * width) + scores.logprobs
        self._ticket.charge_text(len(ids))
        size = self._tokenizer.token_size
        for start in range(0, len(ids), width * _TOKENS_A_CALL):
            part = ids[start : start + width * _TOKENS_A_CALL]
            spelled = await self._decoding.call(partial(self._tokenizer.spell, part))
            for row in range(0, len(part), width):
                spellings, first = spelled[row * size : (row + width) * size], start + row
                values = logprobs[ID_BYTES * first : ID_BYTES * (first + width)]
                yield Frame(FrameKind.PROMPT_TOKEN, 0, 0, blank, spellings, values)
        self._sent.set()

    async def resumed(self, choice: int, steps: AsyncGenerator[Step]) -> AsyncGenerator[Step]:
        """All of a choice's steps, with the one that `frames` has taken."""
        if not choice and self._first_step:
            yield self._first_step
        async for step in steps:
            yield step
