"""`make test-data`."""

import sys

from tools.testdata import FETCHED, REPOSITORY
from tools.testdata.fetch import MANIFEST, FetchError, fetch

try:
    fetch(MANIFEST, FETCHED, REPOSITORY / "build" / "test-data-sources")
except FetchError as error:
    sys.exit(f"The test data was not fetched: {error}")
print(f"The test data is in {FETCHED}. Each source's licence is named in {MANIFEST}.")
