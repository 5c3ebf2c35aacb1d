"""Keeps a released module's import path working after the module has moved."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType


def forward(package: str, **new_paths: str) -> None:
    """Importing `package.NAME` then gives the very module that `new_paths[NAME]` names."""
    _forwarder.new_paths.update({f"{package}.{name}": path for name, path in new_paths.items()})


class _Forwarder:
    """A finder and loader for Python's import system."""

    def __init__(self) -> None:
        self.new_paths: dict[str, str] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self.new_paths else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(self.new_paths[module.__name__])


_forwarder = _Forwarder()
sys.meta_path.append(_forwarder)
