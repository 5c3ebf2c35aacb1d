"""What the reference's stages other than its regular expressions know of Unicode."""

import json
from importlib.resources import files


def unicode_tables() -> dict[str, list[int]]:
    """As tools/unicode_tables.py wrote them."""
    tables: dict[str, list[int]] = json.loads(files("otro").joinpath("unicode.json").read_bytes())
    return tables
