"""`otro evidence` and `otro release`, on simulated evidence, and the client built alone."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest

from otro_attestation.bundle import Record, gpu_nonce
from otro_attestation.signing import SignedRelease
from otro_attestation.tdx.quote import parse_quote
from tests.attestation.scene import MODEL, NONCE, NOW, OTHER_NONCE, TLS_KEY
from tests.data import REPOSITORY

AT = "--at", "2026-06-01T12:00:00Z"
POLICY = "--policy", "policy.toml"
TDX = "evidence", "tdx", "quote", "--collateral", "collateral"
GPU = "evidence", "gpu", "report", "--chain", "chain", "--rims", "rims"
GPU_NONCE = "--nonce", gpu_nonce([OTHER_NONCE, NONCE], TLS_KEY).hex()
BUNDLE = "evidence", "bundle", "record"


@pytest.fixture(autouse=True)
def saved(scene, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bundle = scene.bundle()
    contents = {
        "quote": bundle.quote,
        "collateral": bundle.collateral.intel.to_bytes(),
        "report": bundle.gpu.report,
        "chain": bundle.gpu.chain,
        "record": Record(nonce=NONCE, tls_key=TLS_KEY, bundle=bundle.to_bytes()).to_bytes(),
        "release.json": scene.release.manifest,
        "configuration": scene.configuration,
        "policy.toml": "".join(f"{k} = {json.dumps(v)}\n" for k, v in scene.rules.items()).encode(),
        **{f"rims/{n}": xml for n, xml in enumerate(bundle.collateral.rims)},
        **{f"ocsp/{n}": der for n, der in enumerate(bundle.collateral.ocsp)},
    }
    for name, data in contents.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(data)
    return bundle


def outcome(result):
    output = json.loads(result.stdout)
    assert output["verified"] == (result.exit_code == 0)
    return result.exit_code, output["reason"]


@pytest.mark.parametrize("command", [TDX, (*GPU, *GPU_NONCE, "--ocsp", "ocsp"), BUNDLE])
def test_simulated_evidence_needs_the_opt_in_and_is_labelled(otro, command):
    assert outcome(otro(*command, *AT, "--json")) == (1, "simulated")
    result = otro(*command, *AT, *POLICY, "--json")
    assert outcome(result) == (0, None)
    assert json.loads(result.stdout)["simulated"]
    assert "Verified (SIMULATED" in otro(*command, *AT, *POLICY).stdout


def test_people_see_what_held_what_failed_and_the_remedy(otro):
    result = otro(*BUNDLE, *POLICY, "--at", "2026-06-10")
    *_, held, failed, _, advice = result.stdout.splitlines()
    assert result.exit_code == 1
    assert held.split()[:3] == ["ok", "GPU", "firmware"]
    assert failed.split()[:3] == ["FAIL", "NVIDIA", "revocation"]
    assert "ocsp_expired" in advice
    assert "otro collateral refresh" in advice


def test_skipping_ocsp_is_shown(otro):
    result = otro(*GPU, *GPU_NONCE, *AT, *POLICY, "--unsafe-skip-ocsp")
    assert result.exit_code == 0
    assert "NOT CHECKED" in result.stdout


def test_an_empty_ocsp_folder_is_not_a_skip(otro):
    Path("empty").mkdir()
    result = otro(*GPU, *GPU_NONCE, *AT, *POLICY, "--ocsp", "empty", "--json")
    assert outcome(result) == (1, "ocsp_missing")


@pytest.mark.parametrize(
    ("time", "status"),
    [
        ("2026-06-01T11:00:00Z", 0),
        ("2026-06-01T10:59:59Z", 1),
        ("2026-06-01T13:00:00+02:00", 0),
        ("2026-06-01T12:59:59+02:00", 1),
        ("2026-06-01 11:00", 0),
        (int(NOW.timestamp()), 0),
        ("2026-06-02", 0),
        ("yesterday", 2),
        ("0001-01-01T00:00:00+05:00", 2),
    ],
)
def test_times(otro, time, status):
    assert otro(*TDX, *POLICY, "--at", time).exit_code == status


@pytest.mark.parametrize(
    "command",
    [
        TDX[:3],
        (*TDX[:4], "absent"),
        (*TDX[:4], "rims"),
        (*TDX, "--policy", "quote"),
        (*GPU, *GPU_NONCE),
        (*GPU, *GPU_NONCE, "--ocsp", "ocsp", "--unsafe-skip-ocsp"),
        (*GPU, *GPU_NONCE, "--ocsp", "absent"),
        (*GPU, "--nonce", "abcd", "--ocsp", "ocsp"),
    ],
)
def test_wrong_usage(otro, command):
    assert outcome(otro(*command, "--json")) == (2, "usage")


@pytest.mark.parametrize("size", [0, 100, 1 << 32], ids=["empty", "truncated", "oversized"])
@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("quote", "quote_malformed"),
        ("collateral", "collateral_malformed"),
        ("report", "gpu_report_malformed"),
        ("chain", "gpu_chain"),
        ("rims/0", "rim_missing"),
        ("ocsp/0", "ocsp_missing"),
        ("record", "bundle_malformed"),
    ],
)
def test_damaged_files_are_refused_by_name(otro, name, reason, size):
    with Path(name).open("r+b") as file:
        file.truncate(size)
    gpu = *GPU, *GPU_NONCE, "--ocsp", "ocsp"
    command = {"quote": TDX, "collateral": TDX, "record": BUNDLE}.get(name, gpu)
    assert outcome(otro(*command, *AT, *POLICY, "--json")) == (1, reason)


def test_a_signed_release_is_trusted_through_its_signer(otro, scene):
    first, second = (otro("release", "keygen", name).stdout.strip() for name in ("a", "b"))
    assert Path("a").stat().st_mode & 0o777 == 0o600
    assert otro("release", "keygen", "a").exit_code == 2
    for key in "aba":
        assert otro("release", "sign", "release.json", "--key", key).exit_code == 0
    scene.release = SignedRelease.load(Path("release.json"))
    assert len(scene.release.signatures) == 2
    for signer in (first, second):
        assert scene.verify(releases=[], signers=[signer]).configuration.model.root_hash == MODEL
        assert signer in otro("release", "show", "release.json").stdout
    assert otro("release", "sign", "release.json", "--key", "chain").exit_code == 2
    assert otro("release", "sign", "configuration", "--key", "a").exit_code == 1
    assert not Path("configuration.sig").exists()


def test_show_predicts_what_the_guest_quotes(otro, scene, saved):
    shown = otro("release", "show", "release.json", "--configuration", "configuration").stdout
    quote = parse_quote(saved.quote)
    assert all(value.hex() in shown for value in (quote.mrtd, *quote.rtmrs))
    assert f"sha256:{scene.release.digest}" in shown


def test_help_imports_no_heavy_library():
    code = (
        "import sys, otro_attestation.cli;"
        "assert not {'pydantic', 'cryptography', 'httpx', 'lxml'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_client_asks_for_the_same_libraries_as_the_whole():
    whole, client = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (REPOSITORY, REPOSITORY / "attestation")
    )
    # The whole runs on Linux alone.
    on_linux = {name for name in client["dependencies"] if "win32" not in name}
    assert on_linux < set(whole["dependencies"])
    assert all(client[key] == whole[key] for key in ("version", "requires-python"))


def test_the_client_builds_alone_and_verifies_a_bundle():
    def python(*arguments, **options):
        command = [sys.executable, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout

    shutil.copytree(
        REPOSITORY / "attestation", "source", ignore=shutil.ignore_patterns("__pycache__")
    )
    python("-c", "from setuptools import build_meta; build_meta.build_wheel('..')", cwd="source")
    (wheel,) = Path().glob("otro_client-*-py3-none-any.whl")
    assert "otro_attestation/py.typed" in zipfile.ZipFile(wheel).namelist()
    python(
        "-m",
        "uv",
        "pip",
        "install",
        "--offline",
        "--no-cache",
        "--no-deps",
        "--target",
        "client",
        wheel,
    )

    # -S leaves out this checkout's editable install, and with it the other two packages.
    libraries = os.pathsep.join(["client", sysconfig.get_path("purelib")])
    script = "-S", "client/bin/otro", *BUNDLE, *POLICY, *AT, "--json"
    assert json.loads(python(*script, env={"PYTHONPATH": libraries}))["verified"]
    shown = python("-S", "client/bin/otro", "--version", env={"PYTHONPATH": libraries})
    assert shown == f"otro {wheel.name.split('-')[1]} (the client alone)\n"
    script = "import otro_client.proxy, otro_attestation.client as c; print(c.Transport.__name__)"
    assert python("-S", "-c", script, env={"PYTHONPATH": libraries}) == "Transport\n"


def test_the_whole_distribution_prints_its_version():
    version = importlib.metadata.version("otro")
    command = [Path(sys.executable).with_name("otro"), "--version"]
    result = subprocess.run(command, check=True, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (f"otro {version}\n", "")
