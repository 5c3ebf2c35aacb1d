"""What both real engines need in order to apply biases and grammars."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import torch

from otro.tokenizer import plain_tokens
from otro_protocol.automaton import CONTROL, END
from otro_service.device import upload


def upload_biases(
    records: bytes, vocab_size: int, device: torch.device | str
) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and values. Zeros are spread out, since additions to one id would wait for each other."""
    ids, values = upload(np.frombuffer(records, np.int32), device).view(-1, 2).unbind(1)
    values = values.view(torch.float32)
    spread = torch.arange(len(ids), device=device)
    return torch.where(values == 0, spread, ids) % vocab_size, values


def token_symbols(folder: Path, end_ids: Collection[int], vocab_size: int) -> list[Sequence[int]]:
    """What an automaton reads for each of a network's `vocab_size` ids."""
    tokens = plain_tokens(folder)[:vocab_size]
    tokens += [(b"", False)] * (vocab_size - len(tokens))
    return [
        (END,) if number in end_ids else (CONTROL, *text) if is_special else text
        for number, (text, is_special) in enumerate(tokens)
    ]
