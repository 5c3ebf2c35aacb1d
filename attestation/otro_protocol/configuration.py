"""The guest's measured configuration, as a tenant judges it.

The schema is closed, and a value may be added only if it can neither run code nor weaken a
protection unseen. Its SHA-256 is on the kernel's command line.
"""

from typing import Annotated, Literal

from pydantic import Field, StrictInt

from otro_base.schema import Bytes32, Document, Name

__all__ = ["Configuration", "Model", "TokenizerBudget"]


class Model(Document):
    # The operator's label. Only the root hash says what the model is.
    name: Name
    # Of the dm-verity volume with the weights, tokenizer and chat template.
    root_hash: Bytes32


class TokenizerBudget(Document):
    """The limits within which the guest tunes its tokenizer at start-up."""

    memory_mb: Annotated[StrictInt, Field(ge=1, le=65536)] = 128
    cores: Annotated[StrictInt, Field(ge=1, le=256)] = 4
    # In tokens. With overlap, the host can tell roughly where in the text each chunk ends.
    smallest_chunk: Annotated[StrictInt, Field(ge=256, le=16384, multiple_of=256)] = 1024
    longest_epoch: Annotated[StrictInt, Field(ge=256, le=65536)] = 16384


class Configuration(Document):
    version: Literal[1] = 1
    model: Model
    # The Ed25519 key that signs the list of tenants, and the lowest serial that it may have.
    operator_key: Bytes32
    minimum_tenants_version: Annotated[StrictInt, Field(ge=0)] = 0
    # Tokens of prompt and answer together. None is all that the model has.
    context_length: Annotated[StrictInt, Field(ge=2, lt=2**31)] | None = None
    # None skips the tuning: the pools keep their default size, and no prompt is chunked.
    tokenizer: TokenizerBudget | None = TokenizerBudget()
