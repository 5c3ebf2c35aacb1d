"""Turns one sequence's steps into frames. Text and ids are opaque buffers here."""

from collections.abc import AsyncGenerator, Collection, Iterator
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from otro import Tokenizer
from otro_protocol import wire
from otro_protocol.wire import Frame, FrameKind
from otro_service.engines import Step
from otro_service.inference.batched import Batched
from otro_service.inference.streams import Streams


@dataclass(frozen=True, repr=False)
class Choice:
    index: int
    streams: Streams
    tokenizer: Tokenizer
    decoding: Batched

    async def frames(self, steps: AsyncGenerator[Step]) -> AsyncGenerator[Frame]:
        """One frame for each token, and a last one that says why the choice ended."""
        stream = self.streams.first

        def decode(step: Step) -> Frame:
            nonlocal stream
            if step.finish == "stop":
                return Frame(FrameKind.END_TOKEN, self.index, step.cached_tokens, self._filled(b""))
            text = stream.step(step.token)
            stream = self.streams.after(step.token) or stream
            return self._token_frame(step, text)

        async with aclosing(steps):
            async for step in steps:
                yield await self.decoding.call(partial(decode, step))
                if step.finish or stream.stopped:
                    break
            else:
                raise wire.engine_failed()
        text = self._filled(await self.decoding.call(stream.finish))
        kind = FrameKind.STOP if step.finish == "stop" or stream.stopped else FrameKind.LENGTH
        yield Frame(kind, self.index, step.cached_tokens, text)

    async def padded_frames(
        self, steps: AsyncGenerator[Step], edges: Iterator[int], end_ids: Collection[int]
    ) -> AsyncGenerator[Frame]:
        """The same, up to an edge, from an engine that ignores end tokens.

        Only the core sees where the answer ends. To this code every frame but the last is a token.
        """
        stream, count, edge = self.streams.first.padded(end_ids), 0, next(edges)

        def decode(step: Step) -> Frame:
            nonlocal stream
            kind, text = stream.step(step.token)
            if later := self.streams.after(step.token):
                stream = later.padded(end_ids)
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
        text = self._filled(text)
        yield Frame(FrameKind.PADDING, self.index, step.cached_tokens, text, hidden_kind=kind)

    def _token_frame(self, step: Step, text: bytes, hidden_kind: bytes = b"") -> Frame:
        spellings = b"" if step.candidates is None else self.tokenizer.spell(step.candidates)
        parts = self._filled(text), spellings, step.logprobs, hidden_kind
        return Frame(FrameKind.TOKEN, self.index, step.cached_tokens, *parts)

    def _filled(self, text: bytes) -> bytes:
        return text.ljust(self.streams.frame_size, wire.PADDING)
