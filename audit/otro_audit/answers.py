"""Has a real model answer the prompts, as a host that replays it would, and keeps the lengths."""

import random
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from otro_base.errors import UnavailableError, UsageError
from otro_protocol.wire import bucket
from otro_service.model import StartError, find_model, read_model

LONGEST_PROMPT = 1024  # In bytes. The work on a batch goes by its longest prompt.

_BATCH = 100


class Exchange(NamedTuple):
    """The lengths of a chat of one message, with its template."""

    bucket: int
    prompt_tokens: int
    answer_tokens: int
    """With the end token."""


def choose(texts: list[str], most: int) -> list[str]:
    """A seeded sample."""
    shuffled = random.Random(0).sample(texts, len(texts))
    if len(short := [text for text in shuffled if len(text.encode()) <= LONGEST_PROMPT]) < 2:
        detail = f"--answers needs two prompts of at most {LONGEST_PROMPT:,} bytes"
        raise UsageError(detail, "Add shorter prompts.")
    return short[:most]


def answer(
    texts: Sequence[str], source: str, max_tokens: int, on_answers: Callable[[int], None]
) -> list[Exchange]:
    """Greedily. `source` is a folder or a Hub id, and `on_answers` is told of each batch's size."""
    if not (find_spec("torch") and find_spec("transformers")):
        remedy = "Install OTRO with its extra 'embedded'."
        raise UnavailableError("--answers needs torch and transformers", remedy)
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        served = read_model(folder := find_model(source), Path(source).name)
        tokenizer: Any = AutoTokenizer.from_pretrained(folder)
        messages = [[{"role": "user", "content": text}] for text in texts]
        chats = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        network = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    except (StartError, OSError, ValueError) as error:
        remedy = "For --answers, give --model a model with weights and a chat template."
        raise UsageError(f"{source} can't answer: {error}", remedy) from error
    prompts = tokenizer(chats, add_special_tokens=False)["input_ids"]
    if (room := served.card.context_length - max(map(len, prompts))) < max_tokens:
        detail = f"after the longest prompt, the model's context has room for {room:,} tokens"
        raise UsageError(detail, "Lower --max-tokens.")

    by_length = sorted(range(len(texts)), key=lambda at: len(prompts[at]))
    lengths: dict[int, int] = {}
    for start in range(0, len(texts), _BATCH):
        batch = by_length[start : start + _BATCH]
        answers = _generate(network, [prompts[at] for at in batch], served.end_ids, max_tokens)
        lengths.update(zip(batch, map(len, answers), strict=True))
        on_answers(len(batch))
    return [
        Exchange(bucket(len(chat.encode())), len(prompts[at]), lengths[at])
        for at, chat in enumerate(chats)
    ]


def _generate(
    network: Any, prompts: list[list[int]], end_ids: frozenset[int], max_tokens: int
) -> list[list[int]]:
    """All rows are at one position, and leave as they end, so no work goes into padding."""
    import torch
    from transformers import DynamicCache

    from otro_service.network import _cache_argument

    answers: list[list[int]] = [[] for _ in prompts]
    rows, position = list(range(len(prompts))), min(map(len, prompts))
    feed, cache = [prompt[:position] for prompt in prompts], DynamicCache(config=network.config)
    arguments = {_cache_argument(network.__class__): cache, "use_cache": True, "logits_to_keep": 1}
    with torch.inference_mode():
        while rows:
            output = network(torch.tensor(feed), **arguments)
            feed, kept = [], []
            for at, best in enumerate(output.logits[:, -1].argmax(-1).tolist()):
                prompt, made = prompts[rows[at]], answers[rows[at]]
                if position >= len(prompt):
                    made.append(best)
                    if best in end_ids or len(made) == max_tokens:
                        continue
                feed.append([best if made else prompt[position]])
                kept.append(at)
            if 0 < len(kept) < len(rows):
                cache.batch_select_indices(torch.tensor(kept))
            rows, position = [rows[at] for at in kept], position + 1
    return answers
