"""Walks every token of a vocabulary through a table, in plain torch."""

from collections.abc import Sequence

import numpy as np
import torch

from otro_protocol.automaton import DEAD, END, ROWS_AT, START, WIDTH_AT
from otro_service.device import upload


class Vocabulary:
    """The tokens' symbols, longest token first, so that those with a k-th symbol come first.

    `symbols` holds every token's first symbol, then every second one, and so on. The k-th ones are
    `counts[k]` in number, and begin at `starts[k]`.
    """

    def __init__(self, tokens: Sequence[Sequence[int]], device: torch.device | str) -> None:
        lengths = np.array([len(token) for token in tokens])
        order = np.argsort(-lengths, kind="stable")
        joined = np.fromiter((symbol for token in tokens for symbol in token), np.int16)
        firsts = (lengths.cumsum() - lengths)[order]
        self.counts = [int((lengths > k).sum()) for k in range(lengths.max())]
        columns = [joined[firsts[:count] + k] for k, count in enumerate(self.counts)]
        self.symbols = upload(np.concatenate(columns), device)
        self.starts = upload(np.cumsum([0, *self.counts], dtype=np.int32), device)
        self.lengths = upload(lengths[order].astype(np.int32), device)
        self.ids = upload(order.astype(np.int32), device)
        self.ranks = upload(np.argsort(order).astype(np.int32), device)
        ends = [number for number, token in enumerate(tokens) if token == (END,)]
        self.end_ids = upload(np.array(ends, np.int64), device)

    def __len__(self) -> int:
        return len(self.ids)


class Grammar:
    """One sequence's way through a table, in plain torch. The kernel does the same for a batch."""

    def __init__(self, table: bytes, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._table = upload(np.frombuffer(table, np.int16), vocabulary.ids.device).long() & 0xFFFF
        self._walk_from(torch.full_like(self._table[:1], START))

    def restrict(self, logits: torch.Tensor) -> torch.Tensor:
        alive = self._successors != DEAD
        logits = logits.masked_fill(~alive, -torch.inf)
        ends = self._vocabulary.end_ids
        return logits.index_copy(0, ends, logits[ends].masked_fill(~alive.any(), 0))

    def advance(self, token: torch.Tensor) -> None:
        self._walk_from(self._successors[token])

    def _walk_from(self, state: torch.Tensor) -> None:
        table, vocabulary = self._table, self._vocabulary
        states = state * (vocabulary.lengths > 0)
        for symbols in torch.split(vocabulary.symbols, vocabulary.counts):
            before = states[: len(symbols)]
            cells = ROWS_AT + before * table[WIDTH_AT] + table[symbols.int()]
            before.copy_(table[cells & (len(table) - 1)] * (before != DEAD))
        self._successors = states[vocabulary.ranks]
