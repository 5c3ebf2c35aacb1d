"""Each way in which publishers save a model's settings, against what transformers makes of it."""

import json
from types import SimpleNamespace

import pytest
import tokenizers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, ProcessorMixin
from transformers.models.auto import tokenization_auto

from otro import PoolSettings, Tokenizer
from otro.tokenizer_settings import CLASS_DEFAULTS, IMPLIED_BY
from otro_protocol.architectures import MODEL_TYPES, TEXT_MODEL_TYPES
from otro_service import network_config
from otro_service.model import for_engines, read_model
from otro_service.network_defaults import DEFAULTS
from tests.service import tiny

GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
ARCEE = {"model_type": "arcee", "max_position_embeddings": 64}  # It implies no class of tokenizer.


def token(content, **flags):
    usual = dict.fromkeys(("special", "normalized", "lstrip", "rstrip", "single_word"), False)
    return {"content": content, **usual, **flags}


@pytest.fixture(scope="module")
def description(tmp_path_factory):
    tiny.save_tokenizer(folder := tmp_path_factory.mktemp("words"))
    words = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    words.add_tokens(["<think>", "<|endoftext|>"])
    return words.to_str()


@pytest.fixture
def save(description, tmp_path):
    def save(files):
        usual = {"tokenizer.json": description, "config.json": ARCEE}
        for name, content in (usual | files).items():
            (path := tmp_path / name).parent.mkdir(exist_ok=True)
            path.write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path

    return save


def settings(**given):
    return {"tokenizer_config.json": GENERIC | given}


TOKEN_FILES = {
    "a table adds tokens in the order of their ids": settings(
        added_tokens_decoder={"1000": token("<b>", special=True), "999": token("<a>")}
    ),
    "a table changes flags": settings(
        added_tokens_decoder={"1": token("<think>", special=True, lstrip=True, rstrip=True)}
    ),
    "a table can't make a token ordinary": settings(added_tokens_decoder={"1": token("<|c|>")}),
    "a table leaves flags out": settings(added_tokens_decoder={"999": {"content": "<a>"}}),
    "a name makes a token special": settings(eos_token="<think>", pad_token="guest"),
    "a name does so in a table": settings(
        eos_token="<think>", added_tokens_decoder={"1": token("<think>")}
    ),
    "but not outside it": settings(eos_token="<think>", added_tokens_decoder={}),
    "names add tokens in a fixed order": settings(
        image_token="<c>", pad_token="<a>", bos_token="<b>", add_bos_token=True, unk_token=None
    ),
    "a name has flags": settings(eos_token=token("<a>", lstrip=True) | {"__type": "AddedToken"}),
    "additional tokens": settings(additional_special_tokens=["<b>", "<think>", "<a>"]),
    "extra tokens": settings(extra_special_tokens=["<a>"], additional_special_tokens=["<b>"]),
    "extra tokens with names": settings(extra_special_tokens={"boi_token": "<a>"}),
    "both": settings(extra_special_tokens={}, additional_special_tokens=["<b>"]),
    "the map wins": settings(eos_token="<|end|>", extra_special_tokens=["<c>"])
    | {
        "special_tokens_map.json": {
            "eos_token": token("<a>", rstrip=True),
            "extra_special_tokens": ["<b>"],
        }
    },
    "the map has additional tokens": settings()
    | {"special_tokens_map.json": {"additional_special_tokens": ["<a>"]}},
    "numbered tokens": settings(additional_special_tokens=["<b>"], eos_token="<c>")
    | {"added_tokens.json": {"<b>": 1000, "<a>": 999, "<c>": 1001}},
    "a table hides the older files": settings(eos_token="<|end|>", added_tokens_decoder={})
    | {"special_tokens_map.json": {"eos_token": "<a>"}, "added_tokens.json": {"<b>": 999}},
    "a class has defaults": settings(tokenizer_class="GPT2TokenizerFast", bos_token=None),
    "a model type implies a class": {"config.json": {"model_type": "gpt2"}},
}
TEXT = "A guest <a> <b><c> x <think> y<|c|> <|endoftext|><|end|>"


def skipped_by(theirs):
    added = theirs.added_tokens_encoder.items()
    return {text for text, n in added if not theirs.decode([n], skip_special_tokens=True)}


@pytest.mark.parametrize("case", TOKEN_FILES)
def test_added_and_special_tokens(save, case):
    folder = save(TOKEN_FILES[case])
    theirs, model = AutoTokenizer.from_pretrained(folder), read_model(folder, "m")
    assert set(model.card.control_tokens) == skipped_by(theirs)
    assert model.card.template_tokens == theirs.special_tokens_map
    assert model.vocab_size == len(theirs)
    assert theirs.eos_token_id in {*model.end_ids, None}
    with Tokenizer.from_pretrained(folder, pool=PoolSettings(workers=0)) as ours:
        assert ours.encode(TEXT) == (ids := theirs.encode(TEXT))
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


def test_a_tokenizer_json_that_is_named_itself_stands_alone(save):
    path = save(settings(eos_token="<a>")) / "tokenizer.json"
    with Tokenizer.from_pretrained(path, pool=PoolSettings(workers=0)) as ours:
        assert ours.encode(TEXT) == tokenizers.Tokenizer.from_file(str(path)).encode(TEXT).ids


@pytest.mark.full
@pytest.mark.parametrize("family", ["smollm2", "gpt2", "llama3", "qwen3", "gemma3", "phi3"])
def test_the_tokens_of_real_folders(tokenizer_folder, family, tmp_path):
    for path in tokenizer_folder(family).iterdir():
        (tmp_path / path.name).symlink_to(path)
    if family == "gpt2":
        (tmp_path / "config.json").unlink(missing_ok=True)
        (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    theirs, card = AutoTokenizer.from_pretrained(tmp_path), read_model(tmp_path, "m", 64).card
    assert set(card.control_tokens) == skipped_by(theirs)
    assert card.template_tokens == theirs.special_tokens_map


def test_an_engine_needs_no_code_from_the_publisher(save):
    own = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    files = settings(tokenizer_class="TikTokenTokenizer", auto_map=own, eos_token="<|end|>")
    folder = save(files | {"config.json": {"model_type": "deepseek_v3"}})
    with pytest.raises(ValueError, match="custom code"):
        AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    with for_engines(read_model(folder, "m")) as model:
        theirs = AutoTokenizer.from_pretrained(model.folder, trust_remote_code=False)
    assert theirs.eos_token_id == tiny.END_ID


def test_the_defaults_of_tokenizer_classes():
    for name, defaults in CLASS_DEFAULTS.items():
        named = tokenization_auto.tokenizer_class_from_name(name)().special_tokens_map
        assert {f"{key}_token": text for key, text in defaults.items()} == named
    classes = {
        kind: tokenization_auto.TOKENIZER_MAPPING_NAMES.get(kind) for kind in MODEL_TYPES.values()
    }
    implied = {kind: name for name, kinds in IMPLIED_BY.items() for kind in kinds}
    assert implied == {kind: name for kind, name in classes.items() if name in CLASS_DEFAULTS}


LISTED = [{"name": "default", "template": "D"}, {"name": "tool_use", "template": "T"}]
LEGACY = {"chat_template.json": {"chat_template": "J"}}


@pytest.mark.parametrize(
    "files",
    [
        settings(chat_template="S"),
        settings(chat_template=LISTED),
        settings(chat_template={"default": "D", "rag": "R"}),
        settings(chat_template=LISTED) | {"chat_template.jinja": "one\r\ntwo\n"},
        settings(chat_template="S") | {"additional_chat_templates/tool_use.jinja": "T"},
        settings() | {"chat_template.jinja": "F", "additional_chat_templates/rag.jinja": "R"},
        settings(chat_template="S") | LEGACY,
        settings() | LEGACY,
        settings() | {"processor_config.json": {"chat_template": "P"}},
    ],
)
def test_templates(save, files):
    folder = save(files)
    theirs = (
        AutoTokenizer.from_pretrained(folder).chat_template
        or ProcessorMixin.get_processor_dict(folder)[0]["chat_template"]
    )
    expected = {"default": theirs} if isinstance(theirs, str) else theirs
    assert read_model(folder, "m").card.chat_templates == expected


GEMMA = {"model_type": "gemma3", "text_config": {"hidden_size": 64}}


@pytest.mark.parametrize(
    ("config", "generation"),
    [
        ({"model_type": "llama"}, None),
        ({"model_type": "llama", "eos_token_id": [5, 6]}, None),
        ({"model_type": "llama", "eos_token_id": 5}, {"eos_token_id": [0, 7]}),
        ({"model_type": "llama"}, {"temperature": 1.0}),
        ({"model_type": "qwen3"}, None),
        (GEMMA, None),
        (GEMMA | {"text_config": {"eos_token_id": 9}}, None),
        (GEMMA | {"eos_token_id": [1, 106], "text_config": {"eos_token_id": 1}}, None),
        ({"model_type": "mistral3", "text_config": {"model_type": "ministral3"}}, None),
        ({"model_type": "gpt2", "n_positions": 77, "eos_token_id": 0}, None),
    ],
)
def test_end_tokens_and_context_length(save, config, generation):
    files = {"config.json": config} | ({"generation_config.json": generation} if generation else {})
    model = read_model(folder := save(settings() | files), "m")
    theirs = AutoConfig.from_pretrained(folder)
    if generation:
        ends = GenerationConfig.from_pretrained(folder).eos_token_id
    else:
        ends = GenerationConfig.from_model_config(theirs).eos_token_id
    assert model.end_ids == ({ends} if isinstance(ends, int) else set(ends or ()))
    assert model.card.context_length == theirs.get_text_config().max_position_embeddings


def test_the_defaults_of_networks():
    kinds = {inner for kind in MODEL_TYPES.values() for inner in TEXT_MODEL_TYPES.get(kind, [kind])}
    assert set(DEFAULTS) == kinds
    for kind, defaults in DEFAULTS.items():
        theirs = AutoConfig.for_model(kind)
        for name, value in defaults._asdict().items():
            assert (getattr(theirs, name, None) or None) == (value or None), (kind, name)
    for outer, (inner, *_) in TEXT_MODEL_TYPES.items():
        assert AutoConfig.for_model(outer).get_text_config().model_type == inner


def scaled(kind, rope_type, key="rope_type", **rest):
    return {"model_type": kind, "rope_scaling": {key: rope_type, "factor": 4.0, **rest}}


LONG = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
LENGTHS = [
    (scaled("llama", "linear", "type"), 8192),
    (scaled("llama", "dynamic"), 8192),
    (scaled("llama", "llama3", low_freq_factor=1.0, high_freq_factor=4.0), 2048),
    (scaled("qwen3", "yarn", original_max_position_embeddings=8192), 32768),
    (scaled("phi3", "longrope", **LONG) | {"max_position_embeddings": 16384}, 16384),
    (GEMMA | {"text_config": scaled("gemma3_text", "linear")}, 131072),
    ({"model_type": "gemma4", "text_config": {}}, 131072),
    ({"model_type": "cohere", "model_max_length": 131072}, 131072),
    ({"model_type": "llama", "max_sequence_length": 1024}, 1024),
]


@pytest.mark.parametrize(("config", "length"), LENGTHS)
def test_the_longest_context(config, length):
    assert network_config.longest_context(config) == length


@pytest.mark.full
@pytest.mark.parametrize(("config", "length"), LENGTHS)
def test_that_is_the_most_that_vllm_accepts(save, config, length):
    from vllm.config.model import _get_and_verify_max_len
    from vllm.transformers_utils.config import get_config
    from vllm.transformers_utils.model_arch_config_convertor import ModelArchConfigConvertorBase

    whole = get_config(save({"config.json": config}), trust_remote_code=False)
    text = whole.get_text_config()
    derived = ModelArchConfigConvertorBase(whole, text).derive_max_model_len_and_key()
    known = text, SimpleNamespace(derived_max_model_len_and_key=derived), None
    assert _get_and_verify_max_len(*known, length, False, None) == length
    with pytest.raises(ValueError, match="is greater than"):
        _get_and_verify_max_len(*known, length + 1, False, None)
