"""The networks that a guest serves: those whose code has been read for uses of ids.

In each, ids reach nothing but embeddings on the GPU. vLLM picks its code by the architecture,
and for some it runs that of transformers, which goes by the model type. So both must match.
"""

import json
from collections.abc import Iterator, Mapping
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
    "Gemma4ForCausalLM": "gemma4_text",
    "Gemma4ForConditionalGeneration": "gemma4",
    "Gemma4UnifiedForConditionalGeneration": "gemma4_unified",
    "GemmaForCausalLM": "gemma",
    "Glm4ForCausalLM": "glm4",
    "Glm4MoeForCausalLM": "glm4_moe",
    "Glm4MoeLiteForCausalLM": "glm4_moe_lite",
    "GPT2LMHeadModel": "gpt2",
    "GPTNeoXForCausalLM": "gpt_neox",
    "GptOssForCausalLM": "gpt_oss",
    "GraniteForCausalLM": "granite",
    "GraniteMoeForCausalLM": "granitemoe",
    "GraniteMoeHybridForCausalLM": "granitemoehybrid",
    "KimiK25ForConditionalGeneration": "kimi_k25",
    "Lfm2ForCausalLM": "lfm2",
    "Lfm2MoeForCausalLM": "lfm2_moe",
    "Llama4ForCausalLM": "llama4_text",
    "Llama4ForConditionalGeneration": "llama4",
    "LlamaForCausalLM": "llama",
    "Ministral3ForCausalLM": "ministral3",
    "Mistral3ForConditionalGeneration": "mistral3",
    "MistralForCausalLM": "mistral",
    "MixtralForCausalLM": "mixtral",
    "NemotronForCausalLM": "nemotron",
    "NemotronHForCausalLM": "nemotron_h",
    "Olmo2ForCausalLM": "olmo2",
    "Olmo3ForCausalLM": "olmo3",
    "OlmoeForCausalLM": "olmoe",
    "OPTForCausalLM": "opt",
    "Phi3ForCausalLM": "phi3",
    "PhiForCausalLM": "phi",
    "PhiMoEForCausalLM": "phimoe",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen2MoeForCausalLM": "qwen2_moe",
    "Qwen3_5ForCausalLM": "qwen3_5_text",
    "Qwen3_5ForConditionalGeneration": "qwen3_5",
    "Qwen3_5MoeForCausalLM": "qwen3_5_moe_text",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5_moe",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Qwen3NextForCausalLM": "qwen3_next",
    "SeedOssForCausalLM": "seed_oss",
    "SmolLM3ForCausalLM": "smollm3",
    "StableLmForCausalLM": "stablelm",
    "Starcoder2ForCausalLM": "starcoder2",
}
# These only embed. Any of those above embeds too, if it has the files for that.
EMBEDDING_TYPES = {
    "Gemma3TextModel": "gemma3_text",
    "Qwen3Model": "qwen3",
    "RobertaForMaskedLM": "roberta",
    "RobertaModel": "roberta",
}
_SERVED_TYPES = MODEL_TYPES | EMBEDDING_TYPES
# These also take images. A guest loads only the language model that their `text_config` names.
# Where that has no type, transformers takes the first.
TEXT_MODEL_TYPES = {
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text",),
    "gemma4_unified": ("gemma4_unified_text",),
    "kimi_k25": ("deepseek_v3",),
    "llama4": ("llama4_text",),
    "mistral3": ("mistral", "ministral3"),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
}
# vLLM reads each of these as the other type.
_ALIASES = {"kimi_k2": "deepseek_v3"}
# Without images, their code for M-RoPE takes nothing from the ids but how many there are.
READ_WITH_MROPE = frozenset(name for name in MODEL_TYPES if name.startswith("Qwen3_5"))
_BOTH_WAYS = (True, "all")  # Gemma 4's "vision" holds only within an image.

_SPARSE = "whose sparse attention runs only on DeepGEMM, which a guest leaves out"
_HASHED = "which picks experts by a table of ids, so that a step's time would follow the ids"
_OWN_STATE = "which brings its own state for vLLM's model runner, outside the plugin's reach"
_KNOWN_OBJECTIONS = {
    "DeepseekV32ForCausalLM": _SPARSE,
    "DeepseekV41ForCausalLM": "whose Engram layers look n-grams of ids up in the CPU's memory",
    "DeepseekV4ForCausalLM": _HASHED,
    "DeepseekV4ForConditionalGeneration": _HASHED,
    "Glm5NextForCausalLM": _OWN_STATE,
    "Glm5NextForConditionalGeneration": _OWN_STATE,
    "GlmMoeDsaForCausalLM": _SPARSE,
    "KimiK31ForConditionalGeneration": _OWN_STATE,
    "KimiK3ForConditionalGeneration": _OWN_STATE,
    "KimiLinearForCausalLM": _OWN_STATE,
    "LongcatFlashNgramForCausalLM": "for which the CPU makes n-grams of the ids",
}

_REMEDY = (
    "A guest serves only networks whose code in vLLM is known not to show token ids to the host. "
    "docs/models.md lists them."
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


def type_of(part: Mapping[str, Any]) -> str | None:
    """That of a config.json, or of its `text_config`."""
    given: str | None = part.get("model_type")
    return _ALIASES.get(given or "", given)


def _objections(config: dict[str, Any]) -> Iterator[str]:
    names, model_type = config.get("architectures"), type_of(config)
    if not names or not isinstance(names, list):
        yield f"its config.json, of the type {model_type}, has no list of architectures"
        return
    parts = [config]
    if "text_config" in config or model_type in TEXT_MODEL_TYPES:
        parts.append(config.get("text_config") or {})
    for part in parts:
        for name in part.get("architectures") or ():
            if name not in _SERVED_TYPES:
                why = _KNOWN_OBJECTIONS.get(name, "whose code has not been read for uses of ids")
                yield f"its architecture is {name}, {why}"
            elif type_of(part) != _SERVED_TYPES[name]:
                yield f"it calls itself {name}, but its model type is {type_of(part)}"
    for text in parts[1:]:
        allowed = TEXT_MODEL_TYPES.get(_SERVED_TYPES[names[0]], ())
        if not allowed or (type_of(text) or allowed[0]) not in allowed:
            yield f"it is {names[0]} around a language model of the type {type_of(text)}"
    for part in parts:
        has_mrope = any(key in ("mrope_section", "xdrope_section") for key in _keys(part))
        if has_mrope and names[0] not in READ_WITH_MROPE:
            yield f"it is {names[0]} with M-RoPE, whose positions the CPU works out from the ids"
        if model_type == "roberta" and part.get("position_embedding_type") not in (
            None,
            "absolute",
        ):
            yield f"it is {names[0]} with positions for which vLLM runs other code"
        if names == ["Gemma3TextModel"]:  # EmbeddingGemma, whose attention has been read.
            continue
        if not part.get("is_causal", True) or part.get("use_bidirectional_attention") in _BOTH_WAYS:
            yield f"it is {names[0]} without causal attention, for which the CPU reads the ids"


def _keys(config: dict[str, Any]) -> Iterator[str]:
    """Those that are set, at any depth."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _keys(value)
        if value is not None:
            yield key
