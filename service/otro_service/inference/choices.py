"""Turns one sequence's steps into frames. Text and ids are opaque buffers here."""

from collections.abc import AsyncGenerator, Collection, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from otro import Tokenizer
from otro.stream import DecodeStream
from otro_protocol import wire
from otro_protocol.wire import Frame, FrameKind
from otro_service.engines import Step
from otro_service.inference.batched import Batched


@dataclass(frozen=True, repr=False)
class Choice:
    index: int
    stream: DecodeStream
    tokenizer: Tokenizer
    decoding: Batched

    async def frames(self, steps: AsyncGenerator[Step]) -> AsyncGenerator[Frame]:
        """One frame for each token, and a last one that says why the choice ended."""
        stream = self.stream

        def decode(step: Step) -> Frame:
            if step.finish == "stop":
                blank = wire.PADDING * stream.frame_size
                return Frame(FrameKind.END_TOKEN, self.index, step.cached_tokens, blank)
            return self._token_frame(step, stream.step(step.token))

        async with aclosing(steps):
            async for step in steps:
                yield await self.decoding.call(partial(decode, step))
                if step.finish or stream.stopped:
                    break
            else:
                raise wire.engine_failed()
        text = await self.decoding.call(stream.finish)
        kind = FrameKind.STOP if step.finish == "stop" or stream.stopped else FrameKind.LENGTH
        yield Frame(kind, self.index, step.cached_tokens, text)

    async def padded_frames(
        self, steps: AsyncGenerator[Step], edges: Iterator[int], end_ids: Collection[int]
    ) -> AsyncGenerator[Frame]:
        """The same, up to an edge, from an engine that ignores end tokens.

        Only the core sees where the answer ends. To this code every frame but the last is a token.
        """
        stream, count, edge = self.stream.padded(end_ids), 0, next(edges)

        def decode(step: Step) -> Frame:
            kind, text = stream.step(step.token)
            return self._token_frame(step, text, kind)

        async with aclosing(steps):
            async for step in steps:
                yield await self.decoding.call(partial(decode, step))
                if step.finish:
                    break
                if (count := count + 1) == edge:
                    if stream.reveal_ended():
                        break
                    edge = next(edges)
            else:
                raise wire.engine_failed()
        kind, text = await self.decoding.call(stream.finish)
        yield Frame(FrameKind.PADDING, self.index, step.cached_tokens, text, hidden_kind=kind)

    def _token_frame(self, step: Step, text: bytes, hidden_kind: bytes = b"") -> Frame:
        spellings = b"" if step.candidates is None else self.tokenizer.spell(step.candidates)
        parts = text, spellings, step.logprobs, hidden_kind
        return Frame(FrameKind.TOKEN, self.index, step.cached_tokens, *parts)
