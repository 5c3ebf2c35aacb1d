"""Third parties' test data, which the repository doesn't hold: where it is, and how to get it."""

import os
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
FETCHED = REPOSITORY / ".test-data"
VARIABLE = "OTRO_TEST_DATA"


def find_folder() -> Path | None:
    """The folder that the variable names, or else the first of the usual ones that has data."""
    if named := os.environ.get(VARIABLE):
        return Path(named)
    usual = (REPOSITORY.parent / "shared" / "data", FETCHED)
    return next((folder for folder in usual if (folder / "evidence").is_dir()), None)
