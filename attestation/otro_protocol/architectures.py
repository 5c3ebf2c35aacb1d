"""The networks that a guest serves: those whose code has been read for uses of ids.

In each, ids reach nothing but an embedding on the GPU. vLLM picks its code by the architecture,
and for some it runs that of transformers, which goes by the model type. So both must match.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from otro_base.errors import UsageError

READ_IN = {"vllm": "0.35.0", "transformers": "5.25.1"}

MODEL_TYPES = {
    "ApertusForCausalLM": "apertus",
    "Cohere2ForCausalLM": "cohere2",
    "CohereForCausalLM": "cohere",
    "DeepseekV2ForCausalLM": "deepseek_v2",
    "DeepseekV3ForCausalLM": "deepseek_v3",
    "Exaone4ForCausalLM": "exaone4",
    "FalconForCausalLM": "falcon",
    "Gemma2ForCausalLM": "gemma2",
    "Gemma3ForCausalLM": "gemma3_text",
    "Gemma3ForConditionalGeneration": "gemma3",
    "GemmaForCausalLM": "gemma",
    "Glm4ForCausalLM": "glm4",
    "Glm4MoeForCausalLM": "glm4_moe",
    "GPT2LMHeadModel": "gpt2",
    "GPTNeoXForCausalLM": "gpt_neox",
    "GraniteForCausalLM": "granite",
    "GraniteMoeForCausalLM": "granitemoe",
    "LlamaForCausalLM": "llama",
    "Ministral3ForCausalLM": "ministral3",
    "Mistral3ForConditionalGeneration": "mistral3",
    "MistralForCausalLM": "mistral",
    "MixtralForCausalLM": "mixtral",
    "NemotronForCausalLM": "nemotron",
    "Olmo2ForCausalLM": "olmo2",
    "Olmo3ForCausalLM": "olmo3",
    "OlmoeForCausalLM": "olmoe",
    "OPTForCausalLM": "opt",
    "Phi3ForCausalLM": "phi3",
    "PhiForCausalLM": "phi",
    "PhiMoEForCausalLM": "phimoe",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen2MoeForCausalLM": "qwen2_moe",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "SeedOssForCausalLM": "seed_oss",
    "SmolLM3ForCausalLM": "smollm3",
    "StableLmForCausalLM": "stablelm",
    "Starcoder2ForCausalLM": "starcoder2",
}
# These also take images. A guest loads only the language model that their `text_config` names.
_TEXT_MODEL_TYPES = {"gemma3": ("gemma3_text",), "mistral3": ("mistral", "ministral3")}

_REMEDY = (
    "A guest serves only networks whose code in vLLM is known not to show token ids to the host. "
    "docs/serving.md lists them."
)


def check_architecture(folder: Path) -> None:
    """Raises UsageError, naming the cause, unless a guest may serve the model in this folder."""
    path = folder / "config.json"
    try:
        reason = next(_objections(json.loads(path.read_bytes())), None)
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        remedy = "Name a model in the format of Hugging Face's transformers."
        raise UsageError(f"can't read the architecture from {path}: {error}", remedy) from error
    if reason:
        raise refusal(reason)


def refusal(reason: str) -> UsageError:
    return UsageError(f"the model is refused: {reason}", _REMEDY)


def _objections(config: dict[str, Any]) -> Iterator[str]:
    names, model_type = config.get("architectures"), config.get("model_type")
    if not names or not isinstance(names, list):
        yield f"its config.json, of the type {model_type}, has no list of architectures"
        return
    parts = [config]
    if "text_config" in config or model_type in _TEXT_MODEL_TYPES:
        parts.append(config.get("text_config") or {})
    for part in parts:
        for name in part.get("architectures") or ():
            if name not in MODEL_TYPES:
                yield f"its architecture is {name}"
            elif part.get("model_type") != MODEL_TYPES[name]:
                yield f"it calls itself {name}, but its model type is {part.get('model_type')}"
    for text in parts[1:]:
        allowed = _TEXT_MODEL_TYPES.get(MODEL_TYPES[names[0]], ())
        # Without a type, transformers takes the first.
        if not allowed or text.get("model_type", allowed[0]) not in allowed:
            yield f"it is {names[0]} around a language model of the type {text.get('model_type')}"
    for part in parts:
        if any(key in ("mrope_section", "xdrope_section") for key in _keys(part)):
            yield f"it is {names[0]} with M-RoPE, whose positions the CPU works out from the ids"
        if not part.get("is_causal", True):
            yield f"it is {names[0]} without causal attention, for which the CPU reads the ids"


def _keys(config: dict[str, Any]) -> Iterator[str]:
    """Those that are set, at any depth."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _keys(value)
        if value is not None:
            yield key
