"""Embedding models on the embedded engine: their files, their volume and their start-up."""

import asyncio
import json
from contextlib import nullcontext

import openai
import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, processors
from transformers import AutoConfig, AutoModel

from otro_base.errors import UnavailableError, UsageError
from otro_images.model import choose_files
from otro_protocol.architectures import check_architecture
from otro_protocol.http.server import listen
from otro_protocol.wire import ApiError
from otro_service.boot.known_answer import check_known_answer
from otro_service.local.unattested import serving_both_halves
from otro_service.model import StartError, find_model, read_model
from otro_service.startup import loaded
from otro_service.tuning.measure import measure_engine
from tests.clients.test_references import REAL
from tests.service import tiny
from tests.service.padded import ask, completion
from tests.service.servers import client_for, in_thread

MODULES = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_N": "Normalize"}
DENSE = {"in_features": 128, "out_features": 24, "bias": False}


def modules(kinds):
    return [
        {"path": path, "type": f"sentence_transformers.models.{k}"} for path, k in kinds.items()
    ]


FILES = {
    "modules.json": modules(MODULES),
    "1_Pooling/config.json": {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
    "2_Dense/config.json": DENSE,
    "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": True},
    "config_sentence_transformers.json": {
        "prompts": {"query": "Q: ", "page": "P: "},
        "default_prompt_name": "page",
    },
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


@pytest.fixture
def reference(tmp_path):
    """Saves a RoBERTa in `tmp_path`, and gives its vector for a text by plain torch."""
    torch.manual_seed(0)
    settings = tiny.NETWORK | {"model_type": "roberta", "pad_token_id": 1}
    network = AutoModel.from_config(AutoConfig.for_model(**settings)).eval()
    network.save_pretrained(tmp_path)
    tiny.save_tokenizer(tmp_path)
    words = Tokenizer.from_file(file := str(tmp_path / "tokenizer.json"))
    words.post_processor = processors.RobertaProcessing(("<|end|>", 0), ("<|end|>", 0))
    words.save(file)
    words.enable_truncation(40)
    write(tmp_path, FILES)
    save_file(
        {"linear.weight": (weight := torch.randn(24, 128) / 9)},
        tmp_path / "2_Dense/model.safetensors",
    )

    @torch.inference_mode()
    def vector(text):
        states = network(torch.tensor([words.encode(text).ids])).last_hidden_state[0]
        return torch.nn.functional.normalize((weight @ states.mean(0)).tanh(), dim=0).tolist()

    return vector


def started(source):
    options = {"engine_name": "embedded", "progress": lambda _: nullcontext(), "confidential": True}
    return loaded(str(source), **options)


def test_vectors_follow_the_models_files(reference, tmp_path):
    def vector(text, **more):
        answer = client.embeddings.create(model="default", input=text, extra_body=more)
        return pytest.approx(answer.data[0].embedding, abs=1e-5)

    with (
        started(tmp_path) as pipeline,
        in_thread(serving_both_halves(pipeline, listen())) as url,
        client_for(url) as client,
    ):
        assert vector("A Guest") == reference("p: a guest")
        assert vector("A Guest", prompt_name="query") == reference("q: a guest")
        assert vector("xy " * 99, truncate_prompt_tokens=-1) == reference("p: " + "xy " * 99)
        with pytest.raises(openai.BadRequestError, match="is an embedding model"):
            client.chat.completions.create(model="", messages=[{"role": "user", "content": "a"}])


def test_the_guest_tunes_and_tests_itself_and_writes_no_text(reference, tmp_path, monkeypatch):
    async def check(pipeline):
        assert (await measure_engine(pipeline.engine, pipeline.model)).tokens_a_second > 0
        # Without positions and layers, even random weights tell which letters two sentences share.
        network, pipeline.engine._project = pipeline.engine._network, lambda pooled: pooled
        network.embeddings.position_embeddings.weight.data.zero_()
        del network.encoder.layer[:]
        await check_known_answer(pipeline)
        with pytest.raises(ApiError, match="is an embedding model"):
            await ask(pipeline, completion("Hi"))
        for broken in torch.randn_like, torch.ones_like, torch.zeros_like, lambda v: v * torch.nan:
            monkeypatch.setattr(pipeline.engine, "_project", broken)
            with pytest.raises(UnavailableError, match="known-answer test"):
                await check_known_answer(pipeline)

    with started(tmp_path) as pipeline:
        asyncio.run(check(pipeline))


@pytest.mark.full
def test_a_real_model_knows_the_answer():
    with started(find_model(REAL)) as pipeline:
        asyncio.run(check_known_answer(pipeline))


def test_a_volume_has_the_modules_files(reference, tmp_path):
    write(tmp_path, {"2_Dense/pytorch_model.bin": "", "onnx/config.json": {}})
    inner = {str(name) for name in choose_files(tmp_path) if len(name.parts) > 1}
    assert inner == {"1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"}


def test_an_encoder_without_modules_takes_the_mean_of_all_its_positions(reference, tmp_path):
    for name in FILES:
        (tmp_path / name).unlink()
    model = read_model(tmp_path, "bare")
    assert (model.pooling.mode, model.pooling.embedding.normalized) == ("mean", False)
    assert model.card.context_length == tiny.CONTEXT - 2
    config = json.loads((tmp_path / "config.json").read_text())
    write(tmp_path, {"config.json": config | {"position_embedding_type": "rotary"}})
    with pytest.raises(UsageError, match="other code"):
        check_architecture(tmp_path)


def test_what_would_change_the_vectors_is_refused_by_name(reference, tmp_path):
    cases = [
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "pools by max"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "cls and mean"),
        ("1_Pooling/config.json", {"include_prompt": False}, "leaves its prompts out"),
        ("2_Dense/config.json", DENSE | {"activation_function": "my.Tanh"}, "activation my.Tanh"),
        ("2_Dense/config.json", DENSE | {"use_residual": True}, "not a plain layer"),
        ("modules.json", modules(MODULES | {"4": "LayerNorm"}), "Normalize, LayerNorm"),
        ("modules.json", modules({"": "Transformer", "../1_Pooling": "Pooling"}), "in the folder"),
        ("modules.json", [{"path": "", "type": "custom.Transformer"}], "custom.Transformer"),
        ("modules.json", {"not": "a list"}, "expected form"),
    ]
    for name, content, words in cases:
        write(tmp_path, FILES | {name: content})
        with pytest.raises(StartError, match=words):
            read_model(tmp_path, "odd")
