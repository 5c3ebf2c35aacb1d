"""How a guest says whether its model routes tokens to experts by their content.

It is a header beside the evidence, since `otro verify` has no session in which to get the model's
card. Believe it only once the evidence has shown who holds the connection's key.
"""

import json
from collections.abc import Mapping
from pathlib import Path

HEADER = "otro-experts"
_WORDS = {True: "routed", False: "none"}

# Their networks have experts even if config.json leaves the number to its default.
ROUTED_TYPES = frozenset(
    {
        "deepseek_v2",
        "deepseek_v3",
        "glm4_moe",
        "granitemoe",
        "mixtral",
        "olmoe",
        "phimoe",
        "qwen2_moe",
        "qwen3_moe",
    }
)
_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def statement(folder: Path) -> dict[str, str]:
    """The header for the model in this folder, or none if it has no config.json."""
    if not (path := folder / "config.json").exists():
        return {}
    config = json.loads(path.read_bytes())
    routed = any(
        part.get("model_type") in ROUTED_TYPES or any(part.get(count) for count in _COUNTS)
        for part in (config, config.get("text_config") or {})
    )
    return {HEADER: _WORDS[routed]}


def are_routed(headers: Mapping[str, str]) -> bool | None:
    """None if the guest doesn't say, as one of release 1 doesn't."""
    return {word: value for value, word in _WORDS.items()}.get(headers.get(HEADER, ""))
