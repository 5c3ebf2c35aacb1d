"""A GPU's prefill curve, and the time to the first token on it, with the embedded engine.

`python -m benchmarks.gpu_prefill FILE` also stores the curves, for the paced benchmarks to follow.
"""

import asyncio
import json
import statistics
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.inputs import corpus
from benchmarks.ttft_service import (
    CONTEXT,
    Passages,
    Unprotected,
    compare,
    models,
    service,
)
from otro import Tokenizer
from otro_service.engines import Engine
from otro_service.model import ServedModel
from otro_service.tuning import Budget, autotune
from otro_service.tuning.measure import answer_seconds, synthetic_ids

# The shapes of Qwen3-0.6B and Llama-3.1-8B, each with its own tokenizer.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "0.6B": (
        "qwen3",
        {
            "model_type": "qwen3",
            "vocab_size": 151936,
            "num_hidden_layers": 28,
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_attention_heads": 16,
            "tie_word_embeddings": True,
        },
    ),
    "8B": (
        "llama3",
        {
            "model_type": "llama",
            "vocab_size": 128256,
            "num_hidden_layers": 32,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_attention_heads": 32,
        },
    ),
}
SIZES = (16, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
SPLITS = ((4096, 1024), (4096, 2048), (8192, 1024), (8192, 2048))
REPEATS = 5


def save_random_weights(shape: dict[str, Any], folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        **shape, num_key_value_heads=8, head_dim=128, max_position_embeddings=CONTEXT
    )
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


async def measure_curve(engine: Engine, model: ServedModel) -> dict[str, Any]:
    async def median(size: int, split: int = 0, tokens: int = 1) -> float:
        ids = synthetic_ids(size, model)
        times = [await answer_seconds(engine, ids, split, tokens) for _ in range(1 + REPEATS)]
        return round(statistics.median(times[1:]), 5)

    prefill = {size: await median(size) for size in SIZES}
    extra = [await median(size, split) - await median(size) for size, split in SPLITS]
    return {
        "prefill_seconds": prefill,
        "extra_step_seconds": round(statistics.median(extra), 5),
        "decode_step_seconds": round((await median(16, tokens=9) - prefill[16]) / 8, 5),
    }


async def print_first_tokens(engine: Engine, model: ServedModel) -> None:
    passages = Passages(model, corpus("prompts"))
    with Tokenizer.from_pretrained(model.folder) as tokenizer:
        tuning = await autotune(tokenizer, engine, model, Budget())
        print(*tuning.report(), sep="\n")
        async with (
            service(model, tokenizer, engine, tuning.plan.overlap) as protected,
            service(model, Unprotected(model), engine, None) as unprotected,
        ):
            for size in SIZES[1:]:
                prompts = passages.spread(size, 21 if size <= 4096 else 7)
                print(
                    f"{size:7,} tokens {await compare(protected, unprotected, tokenizer, prompts)}"
                )
        print(f"Stalls: {tokenizer.encode_stats().stalls}")


async def run_shape(name: str, model: ServedModel) -> dict[str, Any]:
    from otro_service.engines.embedded import EmbeddedEngine

    save_random_weights(SHAPES[name][1], model.folder)
    with closing(EmbeddedEngine(model)) as engine:
        curve = await measure_curve(engine, model)
        print(f"\n{name}, {model.card.name}: {curve}")
        await print_first_tokens(engine, model)
    return curve


def main(store: Path | None = None) -> None:
    import torch
    import transformers

    if not torch.cuda.is_available():
        print("Skipped the GPU's prefill curve: there is no CUDA device.")
        return
    setup = (
        f"{torch.cuda.get_device_name()}, embedded engine, random bfloat16 weights, "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )
    print(f"Measured on {setup}.")
    print("Rows: the unprotected time to the first token, what protection adds, and its share of")
    print("waiting for the tokenizer. Medians over pairs of requests on the public prompts.")
    curves = {}
    for name, (family, _) in SHAPES.items():
        for model in models(family):
            curves[name] = asyncio.run(run_shape(name, model))
    if store:
        store.write_text(json.dumps({"version": 1, "setup": setup, **curves}, indent=1) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
