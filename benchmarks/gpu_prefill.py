"""A GPU's prefill curve, as the embedded engine steps it. It needs only torch and transformers.

`python -m benchmarks.gpu_prefill FILE` also stores the curves, for the paced benchmarks to follow.
"""

import json
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
import transformers

from otro_service.batch import MAX_TOKENS_A_STEP
from otro_service.network import next_logits, use_fused_attention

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
DECODED_TOKENS = 8


def random_network(shape: dict[str, Any], device: str) -> Any:
    usual = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}
    config = transformers.AutoConfig.for_model(**usual | shape)
    with torch.device(device):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return network.eval()


@torch.inference_mode()
def seconds(network: Any, steps: Sequence[int]) -> float:
    """The median time of these steps on an empty cache. Each waits for its token."""
    ids = torch.randint(network.config.vocab_size, (sum(steps),), device=network.device)
    times = []
    for _ in range(1 + REPEATS):
        cache, started = transformers.DynamicCache(config=network.config), perf_counter()
        for part in torch.split(ids, list(steps)):
            for step in torch.split(part, MAX_TOKENS_A_STEP):
                logits = next_logits(network, step, cache)
            logits.argmax().item()
        times.append(perf_counter() - started)
    return statistics.median(times[1:])


def measure_curve(
    network: Any, sizes: Sequence[int] = SIZES, splits: Sequence[tuple[int, int]] = SPLITS
) -> dict[str, Any]:
    use_fused_attention(network)
    prefill = {size: seconds(network, [size]) for size in sizes}
    extra = [seconds(network, [split, size - split]) - prefill[size] for size, split in splits]
    decoding = seconds(network, [sizes[0], *[1] * DECODED_TOKENS]) - prefill[sizes[0]]
    return {
        "prefill_seconds": {size: round(time, 5) for size, time in prefill.items()},
        "extra_step_seconds": round(statistics.median(extra), 5),
        "decode_step_seconds": round(decoding / DECODED_TOKENS, 5),
    }


def setup() -> str:
    return (
        f"{torch.cuda.get_device_name()}, the embedded engine's steps, random bfloat16 weights, "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )


def main(store: Path | None = None) -> None:
    if not torch.cuda.is_available():
        print("Skipped the GPU's prefill curve: there is no CUDA device.")
        return
    print(f"Measured on {setup()}.")
    curves = {}
    for name, (_, shape) in SHAPES.items():
        curves[name] = measure_curve(random_network(shape, "cuda"))
        print(f"{name}: {curves[name]}")
    if store:
        store.write_text(json.dumps({"version": 1, "setup": setup(), **curves}, indent=1) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
