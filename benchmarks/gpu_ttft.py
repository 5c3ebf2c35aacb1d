"""The time to the first token on a GPU, with and without protection, on the embedded engine.

`python -m benchmarks.gpu_ttft [SHAPE...]` takes the shapes of `gpu_prefill`.
"""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import torch

from benchmarks.gpu_prefill import SHAPES, SIZES, random_network, setup
from benchmarks.inputs import corpus
from benchmarks.ttft_service import Passages, Unprotected, compare, models, service
from otro import Tokenizer
from otro_service.engines import Engine
from otro_service.engines.embedded import EmbeddedEngine
from otro_service.model import ServedModel
from otro_service.tuning import Budget, autotune


async def print_first_tokens(engine: Engine, model: ServedModel, sizes: Sequence[int]) -> None:
    passages = Passages(model, corpus("prompts"))
    with Tokenizer.from_pretrained(model.folder) as tokenizer:
        tuning = await autotune(tokenizer, engine, model, Budget())
        print(*tuning.report(), sep="\n")
        async with (
            service(model, tokenizer, engine, tuning.plan.overlap) as protected,
            service(model, Unprotected(model), engine, None) as unprotected,
        ):
            for size in sizes:
                prompts = passages.spread(size, 21 if size <= 4096 else 7)
                print(
                    f"{size:7,} tokens {await compare(protected, unprotected, tokenizer, prompts)}"
                )
        print(f"Stalls: {tokenizer.encode_stats().stalls}")


def run_shape(
    family: str, shape: dict[str, Any], device: str, sizes: Sequence[int] = SIZES[1:]
) -> None:
    for model in models(family):
        random_network(shape, device).save_pretrained(model.folder)
        with closing(EmbeddedEngine(model)) as engine:
            asyncio.run(print_first_tokens(engine, model, sizes))


def main(*names: str) -> None:
    if not torch.cuda.is_available():
        print("Skipped the time to the first token on a GPU: there is no CUDA device.")
        return
    print(f"Measured on {setup()}.")
    print("Rows: the unprotected time to the first token, what protection adds, and its share of")
    print("waiting for the tokenizer. Medians over pairs of requests on the public prompts.")
    for name in names or SHAPES:
        print(f"\n{name}")
        run_shape(*SHAPES[name], "cuda")


if __name__ == "__main__":
    main(*sys.argv[1:])
