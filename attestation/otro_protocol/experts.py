"""How a guest says whether its model routes tokens to experts by their content.

It is a header beside the evidence, since `otro verify` has no session in which to get the model's
card. Believe it only once the evidence has shown who holds the connection's key.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from otro_protocol.architectures import type_of

HEADER = "otro-experts"
_WORDS = {True: "routed", False: "none"}

# Their networks have experts even if config.json leaves the number to its default.
ROUTED_TYPES = frozenset(
    {
        "deepseek_v2",
        "deepseek_v3",
        "glm4_moe",
        "glm4_moe_lite",
        "gpt_oss",
        "granitemoe",
        "granitemoehybrid",
        "kimi_k25",
        "lfm2_moe",
        "llama4",
        "llama4_text",
        "mixtral",
        "nemotron_h",
        "olmoe",
        "phimoe",
        "qwen2_moe",
        "qwen3_5_moe",
        "qwen3_5_moe_text",
        "qwen3_moe",
        "qwen3_next",
    }
)
_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def statement(folder: Path) -> dict[str, str]:
    """The header for the model in this folder, or none if it has no config.json."""
    if not (path := folder / "config.json").exists():
        return {}
    config = json.loads(path.read_bytes())
    return {HEADER: _WORDS[_has_experts(config)]}


def _has_experts(config: dict[str, Any]) -> bool:
    parts = config, config.get("text_config") or {}
    if type_of(config) == "nemotron_h":  # It has a number of experts even if no layer uses them.
        layers = config.get("layers_block_type") or config.get("hybrid_override_pattern") or "E"
        return "E" in layers or "moe" in layers
    counts = [part[name] for part in parts for name in _COUNTS if part.get(name) is not None]
    return any(counts) if counts else any(type_of(part) in ROUTED_TYPES for part in parts)


def are_routed(headers: Mapping[str, str]) -> bool | None:
    """None if the guest doesn't say, as one of release 1 doesn't."""
    return {word: value for value, word in _WORDS.items()}.get(headers.get(HEADER, ""))
