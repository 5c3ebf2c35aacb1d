"""A model of how much of a GPU's memory a network takes in vLLM. No GPU has confirmed it."""

from bisect import bisect_right
from dataclasses import dataclass
from math import ceil
from typing import Any, Self

from otro_service.network_config import Config, language_model

GIB = 1 << 30
_SHARE = 0.92  # vLLM's default.
_WORKING_BYTES = 4 * GIB  # Activations, CUDA graphs and grammars.
_VALUE_BYTES = 2
# Where config.json doesn't list the layers, every so many attend to the whole context.
_PERIODS = {
    "cohere2": 4,
    "exaone4": 4,
    "gemma2": 2,
    "gemma3_text": 6,
    "gpt_oss": 2,
    "llama4_text": 4,
    "olmo3": 4,
}
_GEMMA_3 = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    # For each layer with a KV cache, its bytes for a token, and the most tokens that it keeps.
    layers: tuple[tuple[int, int | None], ...]

    @classmethod
    def of(cls, config: Config, file_bytes: int) -> Self:
        """Raises LookupError if config.json leaves out the network's shape."""
        settings = language_model(config)
        is_wide = (config.get("dtype") or config.get("torch_dtype")) == "float32"
        is_halved = is_wide and not config.get("quantization_config")
        per_token = _values_a_token(settings) * _VALUE_BYTES
        layers = tuple((per_token, window) for window in _windows(settings))
        return cls(file_bytes // 2 if is_halved else file_bytes, layers)

    def cache_bytes(self, context_length: int) -> int:
        """For one request. vLLM doesn't start unless one of the greatest length fits."""
        return sum(size * min(context_length, kept or context_length) for size, kept in self.layers)

    def gpus(self, context_length: int, gpu_gib: float) -> int:
        """A power of two, since vLLM splits heads evenly."""
        needed = self.weight_bytes + self.cache_bytes(context_length)
        return 1 << (max(1, ceil(needed / _room(gpu_gib))) - 1).bit_length()

    def longest_on_one_gpu(self, context_length: int, gpu_gib: float) -> int:
        """0 if the weights alone are too large."""
        spare = _room(gpu_gib) - self.weight_bytes
        return bisect_right(range(1, context_length + 1), spare, key=self.cache_bytes)


def _room(gpu_gib: float) -> float:
    return gpu_gib * GIB * _SHARE - _WORKING_BYTES


def _values_a_token(settings: dict[str, Any]) -> int:
    if rank := settings.get("kv_lora_rank"):
        return int(rank + settings["qk_rope_head_dim"])
    if settings["model_type"] == "gemma3_text":  # Google's checkpoints leave these to the class.
        settings = _GEMMA_3 | settings
    heads = settings.get("n_head") or settings["num_attention_heads"]
    width = settings.get("head_dim") or (settings.get("n_embd") or settings["hidden_size"]) // heads
    shared = 1 if settings.get("multi_query") else settings.get("num_key_value_heads")
    return int(2 * (shared or heads) * width)


def _windows(settings: dict[str, Any]) -> list[int | None]:
    """Layers with a state keep no more for a long context than for a short one."""
    window = settings.get("sliding_window") or settings.get("attention_chunk_size")
    kept = {"full_attention": None, "attention": None}
    kept |= dict.fromkeys(("sliding_attention", "chunked_attention"), window)
    return [kept[kind] for kind in _layer_kinds(settings) if kind in kept]


def _layer_kinds(settings: dict[str, Any]) -> list[str]:
    if listed := settings.get("layer_types") or settings.get("layers_block_type"):
        return list(listed)
    if pattern := settings.get("hybrid_override_pattern"):
        return ["full_attention"] * pattern.count("*")
    count = settings.get("n_layer") or settings["num_hidden_layers"]
    if period := settings.get("full_attention_interval"):
        return ["full_attention"] * (count // period)
    period = _PERIODS.get(settings["model_type"], count + 1)
    return ["sliding_attention" if (n + 1) % period else "full_attention" for n in range(count)]
