"""What transformers takes for a setting that config.json leaves out. A test compares the two.

`otro model check` and the engines without a network run where transformers is not installed.
"""

from typing import NamedTuple


class Defaults(NamedTuple):
    max_position_embeddings: int
    vocab_size: int
    eos_token_id: int | list[int] | None
    sliding_window: int | None = None


DEFAULTS = {
    "apertus": Defaults(65536, 131072, 2),
    "cohere": Defaults(8192, 256000, 255001),
    "cohere2": Defaults(8192, 256000, 255001, 4096),
    "deepseek_v2": Defaults(2048, 102400, 2),
    "deepseek_v3": Defaults(4096, 129280, 1),
    "exaone4": Defaults(2048, 102400, 2, 4096),
    "falcon": Defaults(2048, 65024, 11),
    "gemma": Defaults(8192, 256000, 1),
    "gemma2": Defaults(8192, 256000, 1, 4096),
    "gemma3_text": Defaults(131072, 262208, 1, 4096),
    "gemma4_text": Defaults(131072, 262144, 1, 512),
    "gemma4_unified_text": Defaults(262144, 262144, 1, 1024),
    "glm4": Defaults(131072, 151552, [151329, 151336, 151338]),
    "glm4_moe": Defaults(131072, 151552, None),
    "glm4_moe_lite": Defaults(202752, 154880, 1),
    "gpt2": Defaults(1024, 50257, 50256),
    "gpt_neox": Defaults(2048, 50432, 2),
    "gpt_oss": Defaults(131072, 201088, None, 128),
    "granite": Defaults(2048, 32000, 2),
    "granitemoe": Defaults(2048, 32000, 2),
    "granitemoehybrid": Defaults(2048, 32000, 2),
    "lfm2": Defaults(128000, 65536, 2),
    "lfm2_moe": Defaults(128000, 65536, 2),
    "llama": Defaults(2048, 32000, 2),
    "llama4_text": Defaults(131072, 202048, 2),
    "ministral3": Defaults(262144, 131072, 2),
    "mistral": Defaults(131072, 32000, 2, 4096),
    "mixtral": Defaults(131072, 32000, 2),
    "nemotron": Defaults(4096, 256000, 3),
    "nemotron_h": Defaults(4096, 131072, 2),
    "olmo2": Defaults(2048, 50304, 50279),
    "olmo3": Defaults(2048, 50304, 50279, 4096),
    "olmoe": Defaults(4096, 50304, 50279),
    "opt": Defaults(2048, 50272, 2),
    "phi": Defaults(2048, 51200, 2),
    "phi3": Defaults(4096, 32064, 32000),
    "phimoe": Defaults(131072, 32064, 2),
    "qwen2": Defaults(32768, 151936, None),
    "qwen2_moe": Defaults(32768, 151936, None),
    "qwen3": Defaults(32768, 151936, None),
    "qwen3_5_moe_text": Defaults(32768, 248320, None),
    "qwen3_5_text": Defaults(32768, 248320, None),
    "qwen3_moe": Defaults(32768, 151936, None),
    "qwen3_next": Defaults(32768, 151936, None),
    "seed_oss": Defaults(524288, 155136, 2),
    "smollm3": Defaults(32768, 128256, 128001),
    "stablelm": Defaults(4096, 50304, 0),
    "starcoder2": Defaults(4096, 49152, 50256),
}
