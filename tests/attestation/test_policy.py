"""The policy file, as people save and type it."""

import re
from datetime import date

import pytest

from otro_attestation.policy import Policy
from otro_base.errors import UsageError
from tests.data import REPOSITORY

DIGEST = "ab" * 32
EXCEPTION = '[[tcb_exceptions]]\nstatus = "OutOfDate"\nadvisories = ["INTEL-SA-01192"]\n'
CLEAN = f'releases = ["{DIGEST}"]\n{EXCEPTION}expires = 2027-01-31\n'


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "policy.toml").write_bytes(text.encode(encoding))
        return Policy.load(tmp_path / "policy.toml")

    return load


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(DIGEST, f" SHA256:{DIGEST.upper()} "),
        CLEAN.replace("2027-01-31", '"2027-01-31"').replace("INTEL-SA", "intel-sa"),
    ],
    ids=["BOM", "CRLF", "pasted digest", "quoted date"],
)
def test_harmless_variations(load, text):
    policy = load(text)
    assert policy == load(CLEAN)
    assert (policy.releases, policy.tcb_exceptions[0].expires) == ((DIGEST,), date(2027, 1, 31))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("minimum_relase = 3", "minimum_relase: unknown key"),
        (CLEAN + "minimum_release = 3", r"tcb_exceptions\[1\].minimum_release: unknown key"),
        (f'models = "{DIGEST}"', "models: .*list"),
        (f'models = ["{DIGEST}", "abc"]', r"models\[2\]: expected 64"),
        ("gpus = []", "gpus: an empty list"),
        ("platforms = []", "platforms: an empty list"),
        ('unsafe_allow_simulated = "no"', "boolean"),
        ("minimum_release = true", "integer"),
        ("ocsp_grace_hours = 169", "168"),
        ("version = 2", "version"),
        (EXCEPTION, "expires: Field required"),
        (EXCEPTION + "expires = 20270131", "expected a date"),
        (EXCEPTION + 'expires = "01/02/2027"', "expected a date"),
        (CLEAN.replace("OutOfDate", "Revoked"), "status"),
        ("models = []\nmodels = []\n", "line 2"),
        ("version\u00a0= 1", r"line 1.*version\\xa0= 1"),
        ("releases: []", "not valid TOML"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("#" * (1 << 20), "larger than", id="oversized"),
    ],
)
def test_mistakes_are_named(load, text, message):
    with pytest.raises(UsageError, match=message):
        load(text)


def test_utf_16_is_named(load):
    with pytest.raises(UsageError, match="not UTF-8"):
        load(CLEAN, "utf-16")


def test_the_template_is_the_default_policy_and_its_examples_are_valid(otro, load, tmp_path):
    path = tmp_path / "new.toml"
    assert otro("policy", "init", path).exit_code == 0
    assert Policy.load(path) == Policy()
    assert "every guest is refused" in otro("policy", "check", path).stderr
    assert load(re.sub(r"(?m)^# (?=\w+ = |\[\[)", "", path.read_text())).tcb_exceptions


def test_init_never_overwrites(otro, tmp_path):
    (tmp_path / "mine.toml").write_text(CLEAN)
    assert otro("policy", "init", tmp_path / "mine.toml").exit_code == 2
    assert (tmp_path / "mine.toml").read_text() == CLEAN


def test_the_manual_lists_every_key_and_its_examples_are_valid(load):
    manual = (REPOSITORY / "docs" / "policy.md").read_text()
    assert [key for key in Policy.model_fields if f"| `{key}` |" not in manual] == []
    examples = re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)
    assert examples
    assert all(load(example) != Policy() for example in examples)
