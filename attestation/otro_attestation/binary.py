"""A bounds-checked cursor over the little-endian structures of Intel, NVIDIA and UEFI."""

from otro_base.errors import RefusedError
from otro_base.reasons import Reason


class Reader:
    def __init__(self, data: bytes, malformed: Reason) -> None:
        self._data = data
        self._malformed = malformed
        self.offset = 0

    @property
    def rest(self) -> bytes:
        return self._data[self.offset :]

    @property
    def done(self) -> bool:
        return self.offset == len(self._data)

    def peek(self, size: int) -> bytes:
        return self._data[self.offset : self.offset + size]

    def take(self, size: int, what: str) -> bytes:
        data = self.peek(size)
        self.require(len(data) == size, f"{what} is cut short: {len(data)} of {size} bytes")
        self.offset += size
        return data

    def number(self, size: int, what: str) -> int:
        return int.from_bytes(self.take(size, what), "little")

    def counted(self, size: int, what: str) -> bytes:
        """A field that follows its own length, which is `size` bytes wide."""
        return self.take(self.number(size, f"the length of {what}"), what)

    def nested(self, size: int, what: str) -> "Reader":
        return Reader(self.counted(size, what), self._malformed)

    def require(self, condition: bool, otherwise: str) -> None:
        if not condition:
            raise RefusedError(self._malformed, otherwise)
