"""The Python API: that release 1's still works, and that docs/python-api.md has today's."""

import ast
import inspect
import json
import re
import tomllib
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest

from otro_base.errors import OtroError
from otro_protocol import features, onboarding, wire
from otro_protocol.tenants import Limits
from tests.data import REPOSITORY

RELEASED = json.loads(Path(__file__).with_name("release_1").joinpath("interface.json").read_text())
_SETTINGS = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
PACKAGES = [REPOSITORY / path for path in _SETTINGS["tool"]["scikit-build"]["wheel"]["packages"]]


def find(path):
    module, _, name = path.partition(":")
    return reduce(getattr, name.split("."), import_module(module))


@pytest.fixture(scope="module")
def sources():
    """Each module's syntax tree, since some can be imported only in a guest."""
    return {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): ast.parse(path.read_text())
        for package in PACKAGES
        for path in package.rglob("*.py")
    }


def test_every_released_name_takes_its_released_arguments():
    assert len(RELEASED["names"]) > 150
    for path, released in RELEASED["names"].items():
        value = find(path)
        if released:
            now = inspect.signature(value).parameters
            assert set(released) <= now.keys(), path
            positional = [name for name, p in now.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
            kept = [name for name in released if name in positional]
            assert positional[: len(kept)] == kept, path
            added = [p for name, p in now.items() if name not in released]
            assert all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in added), path


@pytest.mark.parametrize(
    "path",
    [
        "otro_attestation.gateway.app:create_gateway",
        "otro_attestation.simulator:Simulator",
        "otro_service.tuning.plan:Plan",
    ],
)
def test_the_modules_that_the_released_docs_point_to_import(path):
    assert find(path)


def test_every_released_error_is_beneath_one_root():
    assert len(RELEASED["errors"]) == 15
    assert [path for path in RELEASED["errors"] if not issubclass(find(path), OtroError)] == []


def test_so_is_every_error_of_today(sources):
    errors = [
        f"{module}:{node.name}"
        for module, tree in sources.items()
        for node in tree.body
        if isinstance(node, ast.ClassDef)
        and not node.name.startswith("_")
        and any(re.search("(Error|Exception)$", ast.unparse(base)) for base in node.bases)
    ]
    assert len(errors) >= len(RELEASED["errors"])
    assert [path for path in errors if not issubclass(find(path), OtroError)] == []


def test_the_page_lists_every_public_name_and_no_other_module_has_any(sources):
    page = (REPOSITORY / "docs/python-api.md").read_text()
    rows = re.findall(r"^\| `([\w.]+)` \|([^|]+)\|", page, re.MULTILINE)
    listed = {module: set(re.findall(r"`(\w+)`", names)) for module, names in rows}
    declared = {
        module: set(ast.literal_eval(node.value))
        for module, tree in sources.items()
        for node in tree.body
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__"
    }
    assert declared == listed
    for module, names in listed.items():
        assert all(hasattr(import_module(module), name) for name in names), module


def test_each_package_says_what_is_private(sources):
    for package in PACKAGES:
        assert "private" in ast.get_docstring(sources[package.name]), package.name


def test_every_later_field_of_a_message_names_its_feature():
    """Otherwise it would be sent to a peer of release 1, which would refuse the message."""
    session = ["version", "token", "seconds", "tenant", "limits"]
    released = {
        onboarding.Session: session,
        onboarding.Proof: ["version", "key", "challenge", "signature"],
        Limits: RELEASED["names"]["otro_attestation.tenants:Limits"],
        **{
            kind: RELEASED["names"][f"otro_attestation.wire:{kind.__name__}"]
            for kind in (wire.ModelCard, wire.Sampling, wire.Envelope)
        },
    }
    for kind, names in released.items():
        unmarked = [
            name
            for name, field in kind.model_fields.items()
            if not any(isinstance(mark, features.Needs) for mark in field.metadata)
        ]
        assert unmarked == names, kind
