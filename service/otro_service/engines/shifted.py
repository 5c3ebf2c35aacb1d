"""Ids as Python ints that all look alike.

CPython keeps the ints up to 256 in a table, so touching one shows its value, and msgpack and pickle
widen an int at 128, 256 and 65,536. With SHIFT added, every id is a fresh int of one internal
digit, and takes four bytes in either format.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from otro import SecretIds

SHIFT = 1 << 29


def shift(ids: SecretIds) -> list[int]:
    shifted: list[int] = (np.frombuffer(bytes(ids), np.int32) | SHIFT).tolist()
    return shifted


def unshift(ids: Sequence[int] | NDArray[np.int32]) -> SecretIds:
    return SecretIds(unshift_to_array(ids).tobytes())


def unshift_to_array(ids: Sequence[int] | NDArray[np.int32]) -> NDArray[np.int32]:
    """Ids that were never shifted, such as an engine's own for warming up, stay as they are."""
    return np.asarray(ids, np.int32) & np.int32(SHIFT - 1)
