"""The contracts that `make lint` holds the imports to can each fail."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.data import REPOSITORY

PYPROJECT = REPOSITORY / "pyproject.toml"
SETTINGS = tomllib.loads(PYPROJECT.read_text())["tool"]
INSIDE = """
otro.cli otro.errors otro_base.errors
otro_attestation.client otro_attestation.commands otro_attestation.gateway
otro_attestation.tenants otro_client.session otro_service.local otro_service.local.cli
otro_service.routes otro_provisioning.fleet otro_provisioning.host
""".split()  # noqa: SIM905
ALLOWED = [
    ("otro_base.errors", "otro.errors"),
    ("otro_attestation.client", "otro_client"),
    ("otro_service.local.cli", "otro_client.session"),
    ("otro_service.routes", "otro"),
    ("otro_provisioning.fleet", "otro_client"),
    ("otro_provisioning.host", "otro_attestation"),
]
FORBIDDEN = {
    "layers": ("otro_protocol", "otro_attestation"),
    "guest": ("otro_service.routes", "otro_client.session"),
    "local": ("otro_service.routes", "otro_service.local"),
    "client": ("otro_client.session", "otro"),
    "keeper": ("otro_provisioning.host", "otro_provisioning.fleet"),
    "forwarding": ("otro_images", "otro_attestation.gateway"),
}


def broken_contracts(folder, imports):
    """Of empty packages that are named as ours are, with only these imports."""
    for module in SETTINGS["importlinter"]["root_packages"] + INSIDE:
        package = folder.joinpath(*module.split("."))
        package.mkdir(parents=True, exist_ok=True)
        lines = [f"import {imported}\n" for importer, imported in imports if importer == module]
        (package / "__init__.py").write_text("".join(lines))
    # With -S, the editable install can't put the real packages in their place.
    program = Path(sys.executable).with_name("lint-imports")
    command = [sys.executable, "-S", program, "--no-cache", "--config", PYPROJECT]
    variables = {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path]), "COLUMNS": "200"}
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    outcomes = dict(re.findall(r"^(.+) (KEPT|BROKEN)", result.stdout, re.MULTILINE))
    contracts = SETTINGS["importlinter"]["contracts"]
    assert len(outcomes) == len(contracts), result.stdout + result.stderr
    assert result.returncode == ("BROKEN" in outcomes.values())
    return {contract["id"] for contract in contracts if outcomes[contract["name"]] == "BROKEN"}


def test_the_allowed_imports_break_no_contract(tmp_path):
    assert broken_contracts(tmp_path, ALLOWED) == set()


def test_every_contract_catches_its_forbidden_import(tmp_path):
    assert set(FORBIDDEN) == {contract["id"] for contract in SETTINGS["importlinter"]["contracts"]}
    for contract, forbidden in FORBIDDEN.items():
        assert broken_contracts(tmp_path, [*ALLOWED, forbidden]) == {contract}


def test_every_package_that_ships_is_held_to_the_layers():
    shipped = {Path(folder).name for folder in SETTINGS["scikit-build"]["wheel"]["packages"]}
    layers = SETTINGS["importlinter"]["contracts"][0]["layers"]
    assert shipped == {package for layer in layers for package in layer.split(" | ")}
