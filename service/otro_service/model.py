"""Finds a model's files and reads its public description."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import snapshot_download

from otro_base.errors import OtroError
from otro_protocol.wire import ModelCard, Sampling

_HUB_FILES = ["*.json", "*.jinja", "*.safetensors", "tokenizer.model"]
_HUB_DUPLICATES = ["onnx/*", "original/*", "consolidated*"]
_SAMPLING_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class StartError(OtroError):
    """The service cannot start. The message says what to do."""


@dataclass(frozen=True)
class ServedModel:
    folder: Path
    card: ModelCard
    vocab_size: int
    end_ids: frozenset[int]


def find_model(source: str, revision: str | None = None, *, weights: bool = True) -> Path:
    """The folder itself, or that of a model from the Hub, downloaded if need be."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder.resolve()
    try:
        return Path(
            snapshot_download(
                source,
                revision=revision,
                allow_patterns=_HUB_FILES,
                ignore_patterns=_HUB_DUPLICATES + ([] if weights else ["*.safetensors"]),
            )
        )
    except (OSError, ValueError, httpx.HTTPError) as error:
        message = f"'{source}' is neither a folder nor a model that the Hub will serve: {error}"
        raise StartError(message) from error


def read_model(folder: Path, name: str, context_length: int | None = None) -> ServedModel:
    try:
        return _describe(folder, name, context_length)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartError(f"A file in {folder} is not in the expected form: {error!r}") from error


def _describe(folder: Path, name: str, context_length: int | None) -> ServedModel:
    config = _read(folder / "config.json")
    config |= config.get("text_config", {})
    limit = config.get("max_position_embeddings", config.get("n_positions"))
    if limit and context_length and context_length > limit:
        raise StartError(f"This model's context holds {limit:,} tokens, not {context_length:,}.")
    if not (context_length := context_length or limit):
        raise StartError(f"{folder / 'config.json'} gives no context length. Set --context-length.")

    tokenizer = _read(folder / "tokenizer.json", required=True)
    added = tokenizer.get("added_tokens", [])
    settings = _read(folder / "special_tokens_map.json") | _read(folder / "tokenizer_config.json")
    generation = _read(folder / "generation_config.json")
    card = ModelCard(
        name=name,
        context_length=context_length,
        chat_templates=_chat_templates(folder, settings),
        template_tokens=_template_tokens(settings),
        control_tokens=[token["content"] for token in added if token["special"]],
        sampling=Sampling(
            **{k: generation[k] for k in _SAMPLING_DEFAULTS if generation.get(k) is not None}
        ),
    )
    ends = generation.get("eos_token_id", config.get("eos_token_id"))
    end_ids = {ends} if isinstance(ends, int) else set(ends or ())
    end_ids |= {t["id"] for t in added if t["content"] == card.template_tokens.get("eos_token")}
    # Gemma's tokenizer has an id that its text-only networks lack; Qwen's networks have spare rows.
    known = 1 + max([len(tokenizer["model"]["vocab"]) - 1, *(token["id"] for token in added)])
    return ServedModel(
        folder, card, min(known, config.get("vocab_size", known)), frozenset(end_ids)
    )


def _chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """As in transformers, templates in files of their own replace those in the settings."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return {name: path.read_text("utf-8-sig") for name, path in files.items()}
    given = settings.get("chat_template") or []
    if isinstance(given, str):
        return {"default": given}
    return {entry["name"]: entry["template"] for entry in given}


def _template_tokens(settings: dict[str, Any]) -> dict[str, str]:
    extra = settings.get("extra_special_tokens")
    named = settings | extra if isinstance(extra, dict) else settings
    tokens = {k: v.get("content") if isinstance(v, dict) else v for k, v in named.items()}
    return {k: v for k, v in tokens.items() if k.endswith("_token") and isinstance(v, str)}


def _read(path: Path, required: bool = False) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartError(f"Cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise StartError(f"{path} does not hold a JSON object.")
    return content
