"""Runs where sentence-transformers is installed: saves small models, and gives models' vectors."""

import json
import shutil
import sys
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

HEADS = {"head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES = {"vocab_size": 50265, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
SMALL = HEADS | SIZES | {"initializer_range": 0.2, "max_position_embeddings": 130}
GEMMA = {
    "use_bidirectional_attention": True,
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"],
}


def save(folder, tokenizer, kind, mode, head, prompts=None, **settings):
    """Random weights, in the shape and with the modules of a published model."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SMALL | settings)
    AutoModel.from_config(config).save_pretrained(folder)
    file = str(tokenizer / "tokenizer.json")
    PreTrainedTokenizerFast(tokenizer_file=file, pad_token="<pad>").save_pretrained(folder)
    modules = [Transformer(str(folder), max_seq_length=100), Pooling(64, mode), *head]
    SentenceTransformer(modules=modules, prompts=prompts, device="cpu").save(
        str(folder), create_model_card=False
    )


def main(real, scratch):
    plain, prompts = {"bias": False, "activation_function": None}, {"query": "Query: "}
    gemma = [Dense(64, 96, **plain), Dense(96, 48, **plain), Normalize()]
    save(scratch / "gemma", real, "gemma3_text", "mean", gemma, prompts, **GEMMA)
    save(scratch / "qwen", real, "qwen3", "lasttoken", [Normalize()], prompts)
    save(scratch / "roberta", real, "roberta", "cls", [Dense(64, 24)], prompts)
    # Qwen's own calls itself a language model, though it has the weights of the body alone.
    config = json.loads((scratch / "qwen/config.json").read_text())
    shutil.copytree(scratch / "qwen", scratch / "qwen as published")
    config["architectures"] = ["Qwen3ForCausalLM"]
    (scratch / "qwen as published/config.json").write_text(json.dumps(config))

    texts, found = json.load(sys.stdin), {}
    for name, folder in {"real": real, **{path.name: path for path in scratch.iterdir()}}.items():
        model = SentenceTransformer(str(folder), device="cpu")
        query = model.encode(texts[0], prompt_name="query")
        vectors = model.encode(texts, batch_size=1)
        found[name] = {"folder": str(folder), "vectors": vectors.tolist(), "query": query.tolist()}
    print(json.dumps(found))


main(*map(Path, sys.argv[1:]))
