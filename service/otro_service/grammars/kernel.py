"""A batch's grammars on the accelerator, in Triton. `walk.Grammar` does the same for one.

A table is a tenant's input, so each index into it is masked to its size. How long a loop runs
depends on the vocabulary alone.
"""

# To Triton, an annotation is an instruction.
# mypy: allow-untyped-defs, allow-untyped-decorators, allow-untyped-calls, allow-incomplete-defs

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from otro_protocol import automaton
from otro_service.device import upload
from otro_service.grammars.walk import Vocabulary

# A sequence keeps its last few states. vLLM may drop the tokens of the two steps that are under way
# when it preempts one, and then goes on from the state before them.
KEPT_STATES = 8

_ROWS_A_BLOCK = 32
# Triton's interpreter takes as long for a small block as for a large one.
_TOKENS_A_BLOCK = 16384 if triton.knobs.runtime.interpret else 1024

_KEPT = tl.constexpr(KEPT_STATES)
_WORDS = tl.constexpr(automaton.SIZES[-1] // 2)
_WIDTH_AT, _ROWS_AT = tl.constexpr(automaton.WIDTH_AT), tl.constexpr(automaton.ROWS_AT)
_DEAD, _START = tl.constexpr(automaton.DEAD), tl.constexpr(automaton.START)


class Grammars:
    """Room for the largest table in each slot, so that no request can run the device out of it."""

    def __init__(self, vocabulary: Vocabulary, slots: int) -> None:
        self._vocabulary, self._device = vocabulary, vocabulary.ids.device
        self._tables = torch.empty(slots, _WORDS.value, dtype=torch.int16, device=self._device)
        self._words = np.zeros(slots, np.int32)
        self.states = torch.zeros(slots, KEPT_STATES, dtype=torch.int32, device=self._device)

    def load(self, slot: int, table: bytes) -> None:
        words = upload(np.frombuffer(table, np.int16), self._device)
        self._tables[slot, : len(words)] = words
        self._words[slot] = len(words)

    def restrict(
        self,
        logits: torch.Tensor,
        last_tokens: torch.Tensor,
        rows: NDArray[np.integer],
        slots: NDArray[np.integer],
        generated: NDArray[np.integer],
    ) -> None:
        """Masks these rows of `logits` in place. Their sequences have `generated` tokens so far.

        Doing a step again does no harm.
        """
        vocabulary, block = self._vocabulary, _TOKENS_A_BLOCK
        plan = np.stack([rows, slots, generated, self._words[slots]], axis=1, dtype=np.int32)
        on_device = upload(plan, self._device)
        shared = on_device, self._tables, self.states, vocabulary.symbols, vocabulary.starts
        _advance[(triton.cdiv(len(rows), _ROWS_A_BLOCK),)](
            *shared,
            vocabulary.lengths,
            vocabulary.ranks,
            last_tokens,
            len(rows),
            len(vocabulary.counts),
            _ROWS_A_BLOCK,
        )
        grid = len(rows), triton.cdiv(len(vocabulary), block)
        alive = torch.empty(grid, dtype=torch.int32, device=self._device)
        _mask[grid](
            *shared,
            vocabulary.lengths,
            vocabulary.ids,
            logits,
            alive,
            logits.stride(0),
            len(vocabulary),
            block,
        )
        ends = (on_device[:, :1].long() * logits.stride(0) + vocabulary.end_ids).flatten()
        scores = logits.view(-1)[ends].view(len(rows), -1)
        at_dead_end = alive.sum(1, keepdim=True) == 0
        logits.view(-1).index_copy_(0, ends, scores.masked_fill(at_dead_end, 0).flatten())


@triton.jit
def _word(table, index):
    return tl.load(table + index).to(tl.int32) & 0xFFFF


@triton.jit
def _next_state(table, words, width, state, symbol):
    cell = _ROWS_AT + state.to(tl.int64) * width + _word(table, symbol)
    return tl.where(state == _DEAD, _DEAD, _word(table, cell & (words - 1)))


@triton.jit(do_not_specialize=["count"])
def _advance(
    plan, tables, states, symbols, starts, lengths,
    ranks, tokens, count, longest, size: tl.constexpr,
):  # fmt: skip
    """Walks each sequence's last token."""
    lane = tl.program_id(0) * size + tl.arange(0, size)
    entry = plan + 4 * tl.minimum(lane, count - 1)
    slot, generated, words = tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    table, kept = tables + slot.to(tl.int64) * _WORDS, states + slot * _KEPT
    width = _word(table, _WIDTH_AT)
    # Before the first token, the last one is the prompt's, which may be no id of the output.
    rank = tl.load(ranks + tl.where(generated > 0, tl.load(tokens + tl.load(entry)), 0))
    length = tl.load(lengths + rank)
    state = tl.load(kept + (generated + _KEPT - 1) % _KEPT)
    for k in range(longest):
        symbol = tl.load(symbols + tl.load(starts + k) + tl.where(k < length, rank, 0))
        state = tl.where(k < length, _next_state(table, words, width, state, symbol), state)
    tl.store(kept + generated % _KEPT, tl.where(generated > 0, state, _START), mask=lane < count)


@triton.jit
def _mask(
    plan, tables, states, symbols, starts, lengths,
    ids, logits, alive, stride, count, size: tl.constexpr,
):  # fmt: skip
    """Walks a block of tokens of about one length from one sequence's state."""
    entry, first = plan + 4 * tl.program_id(0), tl.program_id(1) * size
    slot, generated, words = tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
    table = tables + slot.to(tl.int64) * _WORDS
    width = _word(table, _WIDTH_AT)
    rank = first + tl.arange(0, size)
    length = tl.load(lengths + rank, mask=rank < count, other=0)
    state = tl.where(length > 0, tl.load(states + slot * _KEPT + generated % _KEPT), _DEAD)
    for k in range(tl.load(lengths + first)):
        symbol = tl.load(symbols + tl.load(starts + k) + rank, mask=k < length, other=0)
        state = tl.where(k < length, _next_state(table, words, width, state, symbol), state)
    row = logits + tl.load(entry).to(tl.int64) * stride
    scores = row + tl.load(ids + rank, mask=rank < count, other=0)
    kept = tl.where(state == _DEAD, float("-inf"), tl.load(scores, mask=rank < count))
    tl.store(scores, kept, mask=rank < count)
    tl.store(alive + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1), tl.max(state))
