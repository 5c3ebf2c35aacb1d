import json

import pytest

from otro_service.model import StartError, for_engines, read_model

FLAGS = dict.fromkeys(("normalized", "lstrip", "rstrip", "single_word"), False)
TOKENIZER = {
    "model": {"vocab": {"a": 0, "b": 1}, "merges": []},
    "added_tokens": [
        {"id": 2, "content": "</s>", "special": True, **FLAGS},
        {"id": 3, "content": "<think>", "special": False, **FLAGS},
    ],
}


def write(folder, **files):
    for name, content in {"tokenizer": TOKENIZER, "config": {"n_positions": 64}, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def test_the_description(tmp_path):
    templates = [{"name": "default", "template": "D"}, {"name": "tool_use", "template": "T"}]
    settings = {"eos_token": {"content": "</s>"}, "add_bos_token": True, "chat_template": templates}
    generation = {"eos_token_id": [1], "temperature": 0.6, "top_k": None}
    config = {"text_config": {"max_position_embeddings": 32, "vocab_size": 8}}
    write(tmp_path, tokenizer_config=settings, generation_config=generation, config=config)

    model = read_model(tmp_path, "m")
    assert (model.vocab_size, model.end_ids, model.card.context_length) == (4, {1, 2}, 32)
    assert model.card.chat_templates == {"default": "D", "tool_use": "T"}
    assert model.card.template_tokens == {"eos_token": "</s>"}
    assert model.card.control_tokens == ["</s>"]
    assert model.card.sampling.temperature == 0.6


def test_a_template_file_wins_even_as_windows_saves_it(tmp_path):
    write(tmp_path, tokenizer_config={"chat_template": "old"})
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfnew\r\nline")
    assert read_model(tmp_path, "m").card.chat_templates == {"default": "new\nline"}


@pytest.mark.parametrize(
    ("files", "context_length", "reason"),
    [
        ({}, 65, "holds 64 tokens"),
        ({"config": {}}, None, "--context-length"),
        ({"config": []}, None, "config.json does not hold a JSON object"),
        ({"tokenizer": {}}, None, "damaged at model"),
        ({"tokenizer_config": []}, None, "tokenizer_config.json does not hold a JSON object"),
        ({"tokenizer_config": {"eos_token": {}}}, None, "damaged at eos_token.content"),
        ({"tokenizer_config": {"added_tokens_decoder": []}}, None, "settings are damaged"),
        ({"tokenizer_config": {"chat_template": 1}}, None, "chat_templates"),
        ({"config": {"text_config": 1}}, None, "not in the expected form"),
        ({"generation_config": {"temperature": -1}}, None, "temperature"),
    ],
)
def test_unusable_files(tmp_path, files, context_length, reason):
    with pytest.raises(StartError, match=reason):
        read_model(write(tmp_path, **files), "m", context_length)


def test_the_engines_get_json_without_a_bom(tmp_path):
    model = read_model(write(tmp_path), "m")
    with for_engines(model) as same:
        assert same is model
    for path in tmp_path.iterdir():
        path.write_text(
            json.dumps(json.loads(path.read_text()), indent=1), "utf-8-sig", None, "\r\n"
        )
    (tmp_path / "model.safetensors").write_text("weights")
    assert read_model(tmp_path, "m") == model
    with for_engines(model) as readable:
        assert json.loads((readable.folder / "config.json").read_text()) == {"n_positions": 64}
        assert (readable.folder / "model.safetensors").resolve() == tmp_path / "model.safetensors"
    assert not readable.folder.exists()
