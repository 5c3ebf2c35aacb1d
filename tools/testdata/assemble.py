"""Makes the files that manifest.json lists, from its sources.

A piece is written "SOURCE | STEP ARGUMENT ... | STEP ...", with the steps of steps.py. A source is
one of the manifest's, or a file of our own under own/. A file is one piece, a list of pieces that
are joined, or named pieces. What those become follows from the file's suffix: the members of a
.tar.xz, the strings of a .json object, or the columns of a .jsonl table.
"""

import io
import json
import tarfile
from collections.abc import Callable
from pathlib import Path, PurePath

from tools.testdata.steps import STEPS

OWN = Path(__file__).parent / "own"

Recipe = str | list[str] | dict[str, str]
Read = Callable[[str], bytes]


def assemble(name: str, recipe: Recipe, read: Read) -> bytes:
    """`read` gives the content of one of the manifest's sources."""
    if isinstance(recipe, dict):
        pieces = {key: _piece(piece, read) for key, piece in recipe.items()}
        return _CONTAINERS[PurePath(name).suffix](pieces)
    return b"".join(_piece(p, read) for p in ([recipe] if isinstance(recipe, str) else recipe))


def _piece(text: str, read: Read) -> bytes:
    source, *steps = text.split(" | ")
    own = source.startswith("own/")
    data = (OWN / source.removeprefix("own/")).read_bytes() if own else read(source)
    for step, *arguments in map(str.split, steps):
        data = STEPS[step](data, *arguments)
    return data


def _archive(members: dict[str, bytes]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz", preset=0) as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return packed.getvalue()


def _object(strings: dict[str, bytes]) -> bytes:
    return json.dumps({key: value.decode() for key, value in strings.items()}, indent=1).encode()


def _table(columns: dict[str, bytes]) -> bytes:
    rows = zip(*(map(json.loads, column.splitlines()) for column in columns.values()), strict=True)
    return "".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows).encode()


_CONTAINERS = {".xz": _archive, ".json": _object, ".jsonl": _table}
