"""The warnings of the tenant's checklist, from evidence alone and from a live guest over TLS."""

import json
from dataclasses import replace

import pytest

from otro_protocol import experts
from otro_protocol.architectures import MODEL_TYPES
from tests.onboarding.conftest import model, reference, site, tokenizer  # noqa: F401
from tests.onboarding.site import otro


def test_a_policy_without_platforms_is_warned_of_and_nothing_is_waived(scene):
    anywhere = scene.verify()
    listed = scene.verify(platforms=[anywhere.platform])
    assert [caveat.code for caveat in anywhere.warnings] == ["any_platform"]
    assert listed.warnings == ()
    assert anywhere.checks == listed.checks
    assert {len(check) for check in anywhere.checks} == {3}, "programs unpack them"


@pytest.mark.parametrize(
    ("config", "routed"),
    [
        ({"model_type": "llama"}, False),
        ({"model_type": "qwen3", "num_experts": 0, "text_config": None}, False),
        ({"model_type": "mixtral"}, True),
        ({"model_type": "granitemoehybrid", "num_local_experts": 0}, False),
        ({"model_type": "gemma4", "text_config": {"num_experts": None}}, False),
        ({"model_type": "gemma4", "text_config": {"num_experts": 128}}, True),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*-"}, False),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "MEM*E"}, True),
        ({"model_type": "nemotron_h", "layers_block_type": ["mamba", "moe"]}, True),
        ({"model_type": "gpt_oss", "num_local_experts": 32}, True),
        ({"model_type": "llama4", "text_config": {"num_local_experts": 16}}, True),
    ],
)
def test_experts_are_read_from_the_config(tmp_path, config, routed):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert experts.are_routed(experts.statement(tmp_path)) is routed


def test_no_word_or_a_new_one_means_unknown(tmp_path):
    assert experts.are_routed(experts.statement(tmp_path)) is None
    assert experts.are_routed({experts.HEADER: "hashed"}) is None


@pytest.mark.full
def test_every_served_architecture_with_experts_is_known():
    from transformers import AutoConfig

    def has_experts(kind):
        settings = AutoConfig.for_model(kind).get_text_config().to_dict()
        return any(value for name, value in settings.items() if "expert" in name)

    assert set(filter(has_experts, MODEL_TYPES.values())) == experts.ROUTED_TYPES


@pytest.mark.parametrize(
    ("kind", "routed", "codes"),
    [
        ("llama", False, []),
        ("qwen3_moe", True, ["routed_experts"]),
        (None, None, ["experts_unknown"]),
    ],
)
def test_verify_and_onboard_warn_and_still_succeed(site, tmp_path, kind, routed, codes):  # noqa: F811
    (folder := tmp_path / "model").mkdir()
    if kind:
        (folder / "config.json").write_text(json.dumps({"model_type": kind}))
    site.boot(replace(site.model, folder=folder))
    site.admit("acme")
    for command in "verify", "onboard":
        report = json.loads(otro(command, "--json").stdout)
        assert (report["verified"], report["routed_experts"]) == (True, routed)
        assert [warning["code"] for warning in report["warnings"]] == ["any_platform", *codes]
        waived = [check["component"] for check in report["checks"] if check["waived"]]
        assert waived == ["Trust roots", "Release"]
        lines = [line for line in otro(command).stdout.splitlines() if line.startswith("WARN")]
        assert len(lines) == 3 + len(codes)
        assert "TEE.fail" in lines[2]


def test_a_client_logs_that_the_model_has_experts(site, tmp_path, caplog):  # noqa: F811
    (tmp_path / "config.json").write_text('{"model_type": "mixtral"}')
    site.boot(replace(site.model, folder=tmp_path))
    site.admit("acme")
    site.client().models.list()
    assert "routes each token to experts" in caplog.text


def test_the_word_of_a_guest_that_is_refused_is_not_repeated(site):  # noqa: F811
    guest = site.boot()
    result = otro("verify", guest.tenants, "--unsafe-allow-simulated", "--json", status=1)
    assert "routed_experts" not in json.loads(result.stdout)
