"""Reads an answer whose length is hidden, and hangs up only where the host expects an end."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from otro_protocol.wire import MAX_BUCKET_TOKENS, AnswerHead, Buckets, Frame, FrameKind

Framed = tuple[AnswerHead, Frame]

# The event loop keeps only weak references to tasks.
_readers: set[asyncio.Task[None]] = set()


async def read_to_an_edge(
    frames: AsyncGenerator[Framed], buckets: Buckets, choices: int
) -> AsyncGenerator[Framed]:
    """A caller may leave as soon as it has seen the text. The reading then goes on without it."""
    # Unbounded, since a reader that waits for its caller would show that caller's pace.
    queue: asyncio.Queue[Framed | Exception | None] = asyncio.Queue()
    is_wanted = True

    async def read() -> None:
        edges, counts = buckets.edges(MAX_BUCKET_TOKENS), [0] * choices
        edge = next(edges)
        try:
            async with aclosing(frames):
                async for head, frame in frames:
                    queue.put_nowait((head, frame))
                    counts[frame.choice] += frame.kind != FrameKind.PROMPT_TOKEN
                    if counts[frame.choice] > edge:
                        if not is_wanted:
                            break
                        edge = next(edges, MAX_BUCKET_TOKENS)
        except Exception as error:
            queue.put_nowait(error)
        queue.put_nowait(None)

    _readers.add(reader := asyncio.create_task(read()))
    reader.add_done_callback(_readers.discard)
    has_begun = False
    try:
        while (item := await queue.get()) is not None:
            if isinstance(item, Exception):
                raise item
            has_begun = True
            yield item
    finally:
        is_wanted = False
        # A caller that has seen nothing has nothing to give away.
        if not has_begun:
            reader.cancel()
