"""Takes inputs to an embedding model. Text, ids and vectors are opaque buffers here."""

import asyncio
from collections.abc import Callable, Sequence
from functools import cached_property

from otro import SecretIds, SecretText, Tokenizer
from otro.secret import ID_BYTES, PaddedIds
from otro_protocol import wire
from otro_protocol.wire import ApiError
from otro_service.engines import Engine
from otro_service.model import ServedModel
from otro_service.tenancy.quotas import Ticket


class Inputs:
    def __init__(self, tokenizer: Tokenizer, model: ServedModel) -> None:
        self._tokenizer, self._model = tokenizer, model

    def read(
        self, padded: bytes, envelope: wire.Envelope, on_cost: Callable[[int], None]
    ) -> SecretIds:
        """Blocks. The count of tokens is public, as the engine's work would show it anyway."""
        context, limit = self._model.card.context_length, envelope.truncate_to
        if envelope.prompt_kind == "text":
            ids, closing = (
                self._tokenizer.encode_secret(SecretText(padded), True, on_cost),
                self._closing,
            )
        else:
            on_cost(len(padded))
            found = PaddedIds.of(padded, range(1, len(padded) // ID_BYTES + 1))
            assert found
            ids, closing = found.ids[: int.from_bytes(found.count, "little")], 0
        if 0 < limit < len(ids):
            closing = min(closing, limit)
            ids = ids[: limit - closing] + ids[len(ids) - closing :]
        if len(ids) > context:
            message = (
                f"This model's maximum context length is {context} tokens, but an input has "
                f"{len(ids)}. Split it, or set 'truncate_prompt_tokens' to -1 to drop its end."
            )
            raise ApiError(message, code="context_length_exceeded", param="input")
        if not len(ids) or not ids.all_below(self._model.vocab_size):
            message = f"An input needs tokens, with ids below {self._model.vocab_size}."
            raise ApiError(message, param="input")
        return ids

    @cached_property
    def _closing(self) -> int:
        """How many special tokens follow a text. A truncated one keeps them."""
        whole, bare = (
            self._tokenizer.encode_secret(SecretText.seal("a"), special).reveal()
            for special in (True, False)
        )
        return whole[::-1].index(bare[-1])


async def embed_all(
    engine: Engine, inputs: Sequence[SecretIds], size: int, ticket: Ticket
) -> list[bytes]:
    """Each takes `size` bytes of the tenant's window, so that a batch holds up nobody else."""

    async def embed(ids: SecretIds) -> bytes:
        async with ticket.quota.window(size):
            ticket.check_admitted()
            return await engine.embed(ids)

    tasks = [asyncio.create_task(embed(ids)) for ids in inputs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
