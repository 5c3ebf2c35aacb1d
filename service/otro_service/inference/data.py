"""Frames ids or vectors, which are opaque buffers here, in place of an answer's text."""

from collections.abc import Iterator, Sequence

from otro import SecretIds
from otro_protocol.wire import AnswerHead, Frame, FrameKind

_IDS_A_FRAME = 4096


def id_rows(ids: SecretIds) -> list[bytes]:
    return [bytes(ids[start : start + _IDS_A_FRAME]) for start in range(0, len(ids), _IDS_A_FRAME)]


def data_answer(rows: Sequence[bytes], count: bytes) -> Iterator[bytes]:
    """The head, with `count` as its four bytes of prompt tokens, and the frames."""
    head = AnswerHead(len(rows[0]), 0, 0, 0)
    yield head.pack(count)
    for row in rows:
        yield head.pack_frame(Frame(FrameKind.DATA, text=row))
    yield head.pack_frame(Frame(FrameKind.STOP))
