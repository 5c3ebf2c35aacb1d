"""Steps a network of transformers. It needs only that and torch, so any GPU machine can time it."""

import inspect
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention.bias import causal_lower_right
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

_NAME = "sdpa_in_steps"


def load_network(folder: Path, dtype: torch.dtype | str) -> Any:
    """Some that also take images, such as Mistral 3, have no class for text alone."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    takes_text = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    kind: Any = AutoModelForCausalLM if takes_text else AutoModelForImageTextToText
    return kind.from_pretrained(folder, dtype=dtype, use_safetensors=True, trust_remote_code=False)


def next_logits(
    network: Any, ids: torch.Tensor, kv_cache: Any, pads: torch.Tensor | None = None
) -> torch.Tensor:
    """Adds the ids to the cache, and scores the next token as if the first `pads` were absent."""
    return last_logits(network, ids, kv_cache, pads, 1)[0]


def last_logits(
    network: Any, ids: torch.Tensor, kv_cache: Any, pads: torch.Tensor | None, count: int
) -> torch.Tensor:
    """The same, with a row for the token after each of the last `count` ids."""
    arguments = {_cache_argument(network.__class__): kv_cache}
    if pads is not None:
        arguments |= _without_pads(pads, kv_cache.get_seq_length(), len(ids), network.dtype)
    output = network(ids[None], **arguments, use_cache=True, logits_to_keep=count)
    logits: torch.Tensor = output.logits[0, -count:].float()
    return logits


def _without_pads(
    pads: torch.Tensor, cached: int, new: int, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """The mask is spelled out, because transformers would search a short one on the CPU."""
    keys = torch.arange(cached + new, device=pads.device)
    queries = keys[cached:, None]
    is_seen = (keys >= pads) & (keys < queries) | (keys == queries)
    mask = torch.where(is_seen, 0, torch.finfo(dtype).min).to(dtype)
    return {"attention_mask": mask[None, None], "position_ids": (queries - pads).clamp(min=0).T}


@cache
def _cache_argument(kind: Any) -> str:
    """transformers is renaming this argument, and ignores one that it doesn't know."""
    return "cache" if "cache" in inspect.signature(kind.forward).parameters else "past_key_values"


def use_fused_attention(network: Any) -> None:
    """Stays on torch's fused attention when a prompt comes in several steps."""
    if network.device.type == "cuda" and network.config._attn_implementation == "sdpa":
        # cuDNN plans anew for every length of prompt, which takes longer than the prefill.
        torch.backends.cuda.enable_cudnn_sdp(False)
        AttentionInterface.register(_NAME, sdpa_attention_forward)
        AttentionMaskInterface.register(_NAME, _mask)
        network.set_attn_implementation(_NAME)


def _mask(*, q_length: int, kv_length: int, **rest: Any) -> Any:
    """After a cached prefix transformers spells the causal mask out, which rules out the kernel."""
    is_plain = rest["mask_function"] is causal_mask_function and rest.get("attention_mask") is None
    if is_plain and 1 < q_length < kv_length:
        return causal_lower_right(q_length, kv_length)
    return sdpa_mask(q_length=q_length, kv_length=kv_length, **rest)
