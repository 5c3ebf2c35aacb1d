"""Compares a build and a model volume of one's own with those that an operator published."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from otro_attestation.release import Release
from otro_base import files
from otro_base.errors import UsageError
from otro_images.manifest import sha256_of
from otro_images.model import PackedModel, description_path

_ROOT_LISTING = "root.sha256"
_MAX_LISTING_BYTES = 64 << 20


def release_differences(own: Path, published: Path) -> list[str]:
    """Of two release.json files. Empty only if they are the same, byte for byte."""
    ours, theirs = files.load(Release, own), files.load(Release, published)
    found = [f"{name} {how}" for name, how in _compare(ours.artifacts, theirs.artifacts)]
    for name, digest in ours.artifacts.items():
        copy = published.parent / name
        if theirs.artifacts.get(name) == digest and copy.is_file() and sha256_of(copy) != digest:
            found.append(f"{copy} is not the file that its manifest lists")
    if (published.parent / _ROOT_LISTING).is_file():
        inside = _compare(_read_listing(own.parent), _read_listing(published.parent))
        found += [f"root.img: {name} {how}" for name, how in inside]
    if files.read(own) != files.read(published):
        fields = [name for name, value in ours if value != getattr(theirs, name)]
        found.append(f"{published.name} differs in its {', '.join(fields) or 'layout'}")
    return found


def model_differences(volume: Path, published: Path) -> list[str]:
    """Against the models that the release lists, or else the description beside it."""
    ours = files.load(PackedModel, description_path(volume))
    vouched = files.load(Release, published).models
    if ours.root_hash in vouched:
        return []
    description = description_path(published.parent / volume.name)
    if not description.exists():
        if vouched:
            return [f"{volume.name} is none of the release's models"]
        remedy = f"Put the operator's {description.name} beside it."
        raise UsageError(f"{published} lists no model to compare with", remedy)
    if description.samefile(description_path(volume)):
        remedy = "Pack your own copy into another folder than the release's."
        raise UsageError(f"{volume} would be compared with itself", remedy)
    theirs = files.load(PackedModel, description)
    if ours.root_hash == theirs.root_hash:
        return []
    inside = [f"{volume.name}: {name} {how}" for name, how in _compare(ours.files, theirs.files)]
    return [f"{volume.name} has another root hash", *inside]


def _compare(ours: Mapping[str, object], theirs: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    for name in sorted(ours.keys() | theirs.keys()):
        # Their names end up on a terminal.
        shown = name if name.isprintable() else ascii(name)
        if name not in ours:
            yield shown, "is only in theirs"
        elif name not in theirs:
            yield shown, "is only in yours"
        elif ours[name] != theirs[name]:
            yield shown, "differs"


def _read_listing(folder: Path) -> dict[str, str]:
    text = files.read(folder / _ROOT_LISTING, _MAX_LISTING_BYTES).decode(errors="replace")
    lines = (line.partition("  .") for line in text.splitlines())
    return {path: digest for digest, _, path in lines}
