"""The observers of a whole chat, who see its answer's length too, with and without padding."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from otro_audit.answers import Exchange
from otro_audit.estimate import Observer, suspects_by_value
from otro_protocol.wire import MAX_BUCKET_TOKENS, Buckets

_USUAL = Buckets()
_DOUBLING = Buckets(doubling=True)
_FIXED = Buckets(step=MAX_BUCKET_TOKENS)

# The buckets of the prompt's tokens and of the answer's. Each observer also sees that of bytes.
_PADDINGS: dict[str, tuple[Buckets | None, Buckets | None]] = {
    "chat": (None, None),
    "chat_prompt_hidden": (_USUAL, None),
    "chat_answer_hidden": (None, _USUAL),
    "chat_answer_doubling": (None, _DOUBLING),
    "chat_answer_fixed": (None, _FIXED),
    "chat_both_hidden": (_USUAL, _USUAL),
    "chat_both_doubling": (_USUAL, _DOUBLING),
    "chat_both_fixed": (_USUAL, _FIXED),
}


@dataclass(frozen=True)
class Chats:
    observers: dict[str, Observer]
    max_tokens: int
    answers_at_limit: int


def observe(exchanges: Sequence[Exchange], max_tokens: int) -> Chats:
    def observer(prompt: Buckets | None, answer: Buckets | None) -> Observer:
        of_prompt, of_answer = _rounding(prompt, MAX_BUCKET_TOKENS), _rounding(answer, max_tokens)
        seen: list[Hashable] = [
            (each.bucket, of_prompt(each.prompt_tokens), of_answer(each.answer_tokens))
            for each in exchanges
        ]
        sees = f"prompt {_describe(prompt)}, answer {_describe(answer)}"
        return Observer(sees, "computed", suspects_by_value(seen))

    observers = {name: observer(*buckets) for name, buckets in _PADDINGS.items()}
    return Chats(observers, max_tokens, sum(each.answer_tokens == max_tokens for each in exchanges))


def _rounding(buckets: Buckets | None, most: int) -> Callable[[int], int]:
    if buckets is None:
        return lambda count: count
    return lambda count: next(edge for edge in buckets.edges(most) if edge >= count)


def _describe(buckets: Buckets | None) -> str:
    if buckets is None or buckets == _FIXED:
        return "fixed" if buckets else "exact"
    return "doubling" if buckets.doubling else f"by {buckets.step}"
