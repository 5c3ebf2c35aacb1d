import json
import re
import tomllib
from contextlib import nullcontext

import pytest

from otro_base.errors import UsageError
from otro_protocol.architectures import MODEL_TYPES, READ_IN, check_architecture
from otro_provisioning.rehearsal_model import write_tiny_model
from otro_service.startup import loaded
from tests.data import REPOSITORY


def network(name, model_type=None, **rest):
    return {"architectures": [name], "model_type": model_type or MODEL_TYPES[name], **rest}


GEMMA, MISTRAL = "Gemma3ForConditionalGeneration", "Mistral3ForConditionalGeneration"
LLAMA = network("LlamaForCausalLM")
KIMI, MROPE = network("DeepseekV3ForCausalLM", "kimi_k2"), {"mrope_section": [11, 11, 10]}
SERVED = [
    LLAMA | {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}},
    network("Qwen3MoeForCausalLM", rope_scaling=None, quantization_config={"quant_method": "fp8"}),
    network("Phi3ForCausalLM", auto_map={"AutoConfig": "configuration_phi3.Phi3Config"}),
    network(GEMMA, text_config={"model_type": "gemma3_text"}, vision_config={}),
    network(GEMMA, text_config={"hidden_size": 2560}),
    network(MISTRAL, text_config={"model_type": "ministral3"}),
    network("GptOssForCausalLM", quantization_config={"quant_method": "mxfp4"}),
    network(
        "Gemma4ForConditionalGeneration", text_config={"use_bidirectional_attention": "vision"}
    ),
    network("Qwen3_5ForConditionalGeneration", text_config={"rope_parameters": MROPE}),
    KIMI,
    network("KimiK25ForConditionalGeneration", text_config=KIMI),
]
REFUSED = [
    (network("ArceeForCausalLM", "arcee"), "ArceeForCausalLM, whose code has not been read"),
    (network("DeepseekV4ForCausalLM", "deepseek_v4"), "picks experts by a table of ids"),
    (network("DeepseekV41ForCausalLM", "deepseek_v41"), "Engram"),
    (network("GlmMoeDsaForCausalLM", "glm_moe_dsa"), "DeepGEMM"),
    (network("KimiLinearForCausalLM", "kimi_linear"), "its own state"),
    (network("Gemma4ForCausalLM", use_bidirectional_attention="all"), "without causal attention"),
    (network("Qwen2VLForConditionalGeneration", "qwen2_vl"), "Qwen2VLForConditionalGeneration"),
    (LLAMA | {"architectures": ["LlamaForCausalLM", "LlamaModel"]}, "architecture is LlamaModel"),
    (network("LlamaForCausalLM", "longcat_flash"), "its model type is longcat_flash"),
    ({"model_type": "llama"}, "of the type llama, has no list of architectures"),
    (LLAMA | {"architectures": "LlamaForCausalLM"}, "no list of architectures"),
    (LLAMA | {"rope_scaling": {"mrope_section": [16, 24, 24]}}, "LlamaForCausalLM with M-RoPE"),
    (LLAMA | {"rope_parameters": {"full_attention": {"xdrope_section": [1]}}}, "M-RoPE"),
    (network("Qwen3ForCausalLM", is_causal=False), "without causal attention"),
    (network(GEMMA, text_config={"is_causal": False}), "without causal attention"),
    (network(MISTRAL, text_config={"model_type": "mistral4"}), "of the type mistral4"),
    (network(MISTRAL, text_config=network("Lfm3ForCausalLM", "mistral")), "Lfm3ForCausalLM"),
    (LLAMA | {"text_config": {"model_type": "llama"}}, "around a language model"),
    ([], "can't read the architecture"),
    (LLAMA | {"architectures": [[]]}, "can't read the architecture"),
]


@pytest.mark.parametrize("config", SERVED)
def test_usual_models_are_served(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    assert check_architecture(tmp_path) is None


@pytest.mark.parametrize(("config", "reason"), REFUSED)
def test_others_are_refused_by_name(tmp_path, config, reason):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError, match=reason):
        check_architecture(tmp_path)


def test_only_a_confidential_service_refuses(tmp_path, tokenizer_folder):
    folder = write_tiny_model(tmp_path / "tiny", tokenizer_folder("smollm2"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | network("ArceeForCausalLM", "arcee")))
    options = {"engine_name": "paced", "progress": nullcontext}
    with loaded(str(folder), **options) as pipeline:
        assert pipeline.engine.alive
    refused = pytest.raises(UsageError, match="ArceeForCausalLM")
    with refused, loaded(str(folder), confidential=True, **options):
        pass


def test_the_list_was_read_in_the_releases_that_are_pinned():
    """When a pin moves, read the new release as docs/models.md says, and then change READ_IN."""
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["vllm"] == [f"vllm=={READ_IN['vllm']}"]
    lock = (REPOSITORY / "images/locks/h100.txt").read_text()
    locked = dict(re.findall(r"^python (\S+) (\S+)", lock, re.MULTILINE))
    assert {name: locked[name] for name in READ_IN} == READ_IN


def test_the_manual_names_each_model_type():
    named = set(re.findall(r"`(\w+)`", (REPOSITORY / "docs/models.md").read_text()))
    assert set(MODEL_TYPES.values()) - named == set()
