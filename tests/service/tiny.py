"""A whole model small enough for Triton's interpreter."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from otro_service.model import read_model

CONTEXT, END_ID, CONTROL_ID = 256, 0, 1
# More rows than the tokenizer has tokens, as in Qwen's networks.
NETWORK = {
    "model_type": "llama",
    "vocab_size": 384,
    "hidden_size": 128,
    "intermediate_size": 32,
    "head_dim": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "initializer_range": 0.2,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END_ID,
}
TEXT = 'A guest follows {"the": ["table", 1024]} that it never reads, naïve as that sounds. 患者'


def save_tokenizer(folder):
    words = Tokenizer(models.BPE())
    words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    words.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=360,
        special_tokens=["<|end|>", "<|c|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    words.train_from_iterator([TEXT], trainer)
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<|end|>").save_pretrained(folder)


def save_model(folder, **changes):
    torch.manual_seed(0)
    settings = NETWORK | changes
    if settings["model_type"] == "falcon":
        del settings["head_dim"]  # It works that out itself.
    config = AutoConfig.for_model(**settings)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    save_tokenizer(folder)
    return read_model(folder, "tiny", CONTEXT)
