"""A whole model small enough for Triton's interpreter, and tables to steer it with."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from otro_protocol import automaton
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
    config = AutoConfig.for_model(**NETWORK | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    save_tokenizer(folder)
    return read_model(folder, "tiny", CONTEXT)


def random_table(seed, states=40, width=12, dead=0.3, may_end=0.0, at_least=0):
    """What it allows changes with every byte, so that a state which is off shows at once."""
    rng = random.Random(seed)
    classes = [rng.randrange(1, width) for _ in range(automaton.SYMBOLS)]
    classes[automaton.END] = 0

    def cell(is_alive):
        return rng.randrange(1, states) if is_alive else automaton.DEAD

    rows = [
        [cell(rng.random() < may_end), *(cell(rng.random() > dead) for _ in range(width - 1))]
        for _ in range(1, states)
    ]
    return automaton.pack(classes, [[0] * width, *rows], at_least)


def spelling_table(symbols):
    """Allows these symbols, in this order, and nothing else."""
    used = [None, *dict.fromkeys(symbols)]
    classes = [used.index(s) if s in used else 0 for s in range(automaton.SYMBOLS)]
    rows = [[at + 2 if s == wanted else 0 for s in used] for at, wanted in enumerate(symbols)]
    return automaton.pack(classes, [[0] * len(used), *rows])


def hostile_tables():
    """Indices far past the end, a dead state with a way out, and nothing allowed at all."""
    smallest, largest = automaton.SIZES[0], automaton.SIZES[-1]
    sparse = bytes(random.Random(2).choices([0, 0, 255, 77], k=smallest))
    return [b"\xff" * smallest, random.Random(1).randbytes(largest), sparse, bytes(smallest)]
