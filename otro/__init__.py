"""An oblivious tokenizer: no branch and no address depends on the text.

Only the names in `__all__` here are public, and the modules are private: docs/python-api.md.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from otro.errors import (
    OtroError,
    TextRefusedError,
    TokenizerClosedError,
    TokenizerNotFoundError,
    UnsupportedCpuError,
    UnsupportedTokenizerError,
)

__all__ = [
    "DecodeStream",
    "OtroError",
    "PoolSettings",
    "PoolStats",
    "SecretIds",
    "SecretText",
    "TextRefusedError",
    "Tokenizer",
    "TokenizerClosedError",
    "TokenizerNotFoundError",
    "UnsupportedCpuError",
    "UnsupportedTokenizerError",
    "bucket",
    "reveal_frames",
]

if TYPE_CHECKING:
    from otro.pool import PoolSettings, PoolStats
    from otro.secret import SecretIds, SecretText, bucket
    from otro.stream import DecodeStream, reveal_frames
    from otro.tokenizer import Tokenizer
else:
    _MODULES = {
        **dict.fromkeys(["PoolSettings", "PoolStats"], "pool"),
        **dict.fromkeys(["SecretIds", "SecretText", "bucket"], "secret"),
        **dict.fromkeys(["DecodeStream", "reveal_frames"], "stream"),
        "Tokenizer": "tokenizer",
    }

    def __getattr__(name: str) -> object:
        """Imports on first use, because OTRO's other packages want only the root of the errors."""
        if name not in _MODULES:
            raise AttributeError(f"module 'otro' has no attribute {name!r}")
        return getattr(import_module(f"otro.{_MODULES[name]}"), name)
