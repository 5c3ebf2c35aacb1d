"""How an embedding model makes one vector of an input, as sentence-transformers' files say."""

import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from otro_base.errors import OtroError
from otro_protocol.architectures import EMBEDDING_TYPES
from otro_protocol.wire import Embedding
from otro_service.network_config import Config, language_model, longest_context

# A model's volume has these folders, and so no module may lie elsewhere.
MODULE_FOLDERS = ("[0-9]_Pooling", "[0-9]_Dense")

Mode = Literal["cls", "mean", "lasttoken"]
_MODES: dict[str, Mode] = {
    "cls": "cls",
    "mean": "mean",
    "lasttoken": "lasttoken",
    "cls_token": "cls",
    "mean_tokens": "mean",  # As flags, in older files.
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
_VECTOR = "sentence_embedding"


class UnusablePoolingError(OtroError):
    """Going on without the part that it names would give other vectors than the model's."""


@dataclass(frozen=True)
class Dense:
    folder: str
    in_features: int
    out_features: int
    bias: bool
    activation: str  # A class of torch.nn.


@dataclass(frozen=True)
class Pooling:
    mode: Mode
    layers: tuple[Dense, ...]
    max_tokens: int | None
    embedding: Embedding


def read_pooling(folder: Path, config: Config) -> Pooling | None:
    """None unless this is an embedding model. An encoder without these files takes the mean."""
    is_encoder = any(name in EMBEDDING_TYPES for name in config.get("architectures") or ())
    if (modules := _read(folder / "modules.json")) is None and not is_encoder:
        return None
    described = _read(folder / "config_sentence_transformers.json") or {}
    settings = _read(folder / "sentence_bert_config.json") or {}
    if (task := settings.get("transformer_task", "feature-extraction")) != "feature-extraction":
        raise UnusablePoolingError(f"its task is {task}")
    kinds = [module["type"] for module in modules or ()]
    if strange := [kind for kind in kinds if not kind.startswith("sentence_transformers.")]:
        raise UnusablePoolingError(f"its module {strange[0]} is not one of sentence-transformers")
    kinds = [kind.rpartition(".")[2] for kind in kinds]
    normalized, dense = kinds[-1:] == ["Normalize"], kinds.count("Dense")
    known = ["Transformer", "Pooling", *["Dense"] * dense, *["Normalize"] * normalized]
    if modules is not None and (kinds != known or modules[0]["path"]):
        raise UnusablePoolingError(f"its modules are {', '.join(kinds)}")

    pooling = _module(folder, modules[1]) if modules else {}
    layers = tuple(_dense(folder, module) for module in (modules or [])[2:][:dense])
    prompts = {name: text or "" for name, text in (described.get("prompts") or {}).items()}
    mode = _mode(pooling)
    if any(prompts.values()) and mode != "lasttoken" and not pooling.get("include_prompt", True):
        raise UnusablePoolingError("it leaves its prompts out of the pooling")
    embedding = Embedding(
        dimensions=layers[-1].out_features if layers else language_model(config)["hidden_size"],
        normalized=normalized,
        lower_case=bool(settings.get("do_lower_case")),
        prompts={"query": "", "document": ""} | prompts,  # sentence-transformers adds these.
        default_prompt=described.get("default_prompt_name"),
    )
    return Pooling(mode, layers, _max_tokens(folder, config, settings), embedding)


def _mode(pooling: Config) -> Mode:
    flags = [key for key, is_set in pooling.items() if key.startswith("pooling_mode_") and is_set]
    given = pooling.get("pooling_mode") or [key.removeprefix("pooling_mode_") for key in flags]
    first, *more = [given] if isinstance(given, str) else given or ["mean"]
    if more or first not in _MODES:
        raise UnusablePoolingError(f"it pools by {' and '.join([first, *more])}")
    return _MODES[first]


def _dense(folder: Path, module: Config) -> Dense:
    layer = _module(folder, module)
    activation = layer.get("activation_function", "torch.nn.Tanh")
    name = activation.rpartition(".")[2]
    if not activation.startswith("torch.nn.") or name not in _ACTIVATIONS:
        raise UnusablePoolingError(f"its {module['path']} has the activation {activation}")
    ends = {layer.get(f"module_{end}_name") or _VECTOR for end in ("input", "output")}
    if layer.get("use_residual") or ends != {_VECTOR}:
        raise UnusablePoolingError(f"its {module['path']} is not a plain layer")
    sizes = layer["in_features"], layer["out_features"]
    return Dense(module["path"], *sizes, layer.get("bias", True), name)


def _max_tokens(folder: Path, config: Config, settings: Config) -> int | None:
    positions = longest_context(config)
    if positions and config.get("model_type") == "roberta":
        positions -= config.get("pad_token_id", 1) + 1  # It counts them from there.
    tokenizer = _read(folder / "tokenizer_config.json") or {}
    chosen = settings.get("max_seq_length") or tokenizer.get("model_max_length")
    return min((int(limit) for limit in (positions, chosen) if limit), default=None)


def _module(folder: Path, module: Config) -> Config:
    if not any(fnmatchcase(module["path"], pattern) for pattern in MODULE_FOLDERS):
        raise UnusablePoolingError(f"it has a module in the folder '{module['path']}'")
    settings: Config = json.loads((folder / module["path"] / "config.json").read_bytes())
    return settings


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else None
