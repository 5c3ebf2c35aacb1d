"""Packs a model as a read-only volume whose dm-verity root hash says what it is."""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Literal

import httpx
from huggingface_hub import snapshot_download

from otro_base import files
from otro_base.errors import ToolError, UsageError
from otro_base.schema import Bytes32, Document
from otro_images.erofs import write_erofs
from otro_images.manifest import sha256_of
from otro_images.verity import append_hash_tree
from otro_protocol.architectures import check_architecture
from otro_service.pooling import MODULE_FOLDERS

MAX_FILES = 4096
# Data only: no pickles and no code. Changing these lists changes models' root hashes.
_FOLDERS = {
    ".": ("*.json", "*.jinja", "*.safetensors", "tokenizer.model"),
    "additional_chat_templates": ("*.jinja",),
    **dict.fromkeys(MODULE_FOLDERS, ("config.json", "model.safetensors")),
}
_LEFT_OUT = (".*", "consolidated*")
# The Hub's patterns match across folders. Those of modules begin with a digit.
_IN_OTHER_FOLDERS = ("[!0-9]*/*.json", "[!0-9]*/*.safetensors", "*/*.model")
_REQUIRED = {
    "config.json": "Name a model in the format of Hugging Face's transformers.",
    "tokenizer.json": (
        "Save the tokenizer with transformers' save_pretrained, which writes one. "
        "For a tiktoken.model, download the model and run `otro convert-tokenizer` on its folder."
    ),
    "*.safetensors": "Convert the weights to safetensors. Other formats can run code as they load.",
}


class PackedModel(Document):
    """Lies beside the volume. It helps to find a difference; only the root hash is measured."""

    version: Literal[1] = 1
    root_hash: Bytes32
    files: Mapping[str, Bytes32]


def description_path(volume: Path) -> Path:
    return volume.parent / f"{volume.name}.json"


def pack(source: str, revision: str | None, volume: Path) -> PackedModel:
    folder = find(source, revision)
    try:
        chosen = choose_files(folder)
        check_architecture(folder)
        check_tokenizer(folder)
        volume.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=volume.parent, prefix=".draft-") as drafts:
            draft = Path(drafts, volume.name)
            with draft.open("wb") as image:
                write_erofs(chosen, image)
            packed = PackedModel(
                root_hash=append_hash_tree(draft).root_hash,
                files={str(name): sha256_of(path) for name, path in chosen.items()},
            )
            draft.replace(volume)
    except OSError as error:
        remedy = "Check the paths and the free space."
        raise UsageError(f"can't pack {source} into {volume}: {error}", remedy) from error
    files.write(description_path(volume), packed.to_bytes())
    return packed


def find(source: str, revision: str | None, *, weights: bool = True) -> Path:
    if (folder := Path(source).expanduser()).is_dir():
        if revision is not None:
            raise UsageError(f"{source} is a folder, which has no revisions", "Drop --revision.")
        return folder.resolve()
    if not re.fullmatch(r"[0-9a-f]{40}", revision or ""):
        raise UsageError(
            f"{source} is not a folder, and a model from the Hub needs a pinned revision",
            "Give --revision with all 40 digits of a commit. A branch or tag can move.",
        )
    wanted = [str(PurePosixPath(f, name)) for f, names in _FOLDERS.items() for name in names]
    if not weights:
        wanted = [name for name in wanted if not name.endswith(".safetensors")]
    try:
        return Path(
            snapshot_download(
                source,
                revision=revision,
                allow_patterns=wanted,
                ignore_patterns=[*_LEFT_OUT, *_IN_OTHER_FOLDERS],
            )
        )
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise hub_failure(source, error) from error


def hub_failure(source: str, error: Exception) -> ToolError:
    remedy = "Check the id and the revision. A gated model needs HF_TOKEN."
    return ToolError(f"the Hub does not serve {source}: {error}", remedy)


def is_packed(name: str, folder: str = ".") -> bool:
    is_wanted = any(fnmatchcase(name, pattern) for pattern in _FOLDERS[folder])
    return is_wanted and not any(fnmatchcase(name, pattern) for pattern in _LEFT_OUT)


def check_required(source: object, names: Collection[str]) -> None:
    for pattern, remedy in _REQUIRED.items():
        if not any(fnmatchcase(name, pattern) for name in names):
            raise UsageError(f"{source} has no {pattern}", remedy)


def choose_files(folder: Path) -> dict[PurePosixPath, Path]:
    chosen = {
        PurePosixPath(path.relative_to(folder)): path
        for inner in _FOLDERS
        for path in sorted(folder.glob(f"{inner}/*"))
        if is_packed(path.name, inner)
    }
    if len(chosen) > MAX_FILES:
        raise UsageError(f"{folder} has more than {MAX_FILES} files to pack", "Name one model.")
    check_required(folder, [str(name) for name in chosen])
    for name, path in chosen.items():
        if not path.is_file() or not path.name.isprintable():
            raise UsageError(f"{path} is not a plain file with a printable name", "Move it away.")
        if name.suffix == ".safetensors":
            _check_weights(path)
    return chosen


def _check_weights(path: Path) -> None:
    """Finds an interrupted download or a Git LFS pointer, which would otherwise fail at boot."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(length, 100 << 20)))
            ends = [v["data_offsets"][1] for k, v in header.items() if k != "__metadata__"]
            whole = 8 + length + max(ends, default=0) == size
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            whole = False
    if not whole:
        remedy = "Download it again. In a Git clone, run `git lfs pull`."
        raise UsageError(f"{path} is not a whole safetensors file", remedy)


def check_tokenizer(folder: Path) -> None:
    """Through the command, so that packing doesn't load the tokenizer's native core."""
    otro = sys.executable, "-P", "-c", "from otro.cli import main; main()"
    result = subprocess.run(
        [*otro, "tokenize", "--tokenizer", folder, "OTRO"], capture_output=True, errors="replace"
    )
    if result.returncode:
        reason = result.stderr.strip().removeprefix("error: ")
        remedy = "Choose a model whose tokenizer OTRO supports: the guest has no other."
        raise UsageError(f"the tokenizer is refused: {reason}", remedy)
