"""What a guest writes on its serial console for the host's programs to read.

A guest that stops early never opens a port. So it shows its boot log and a quote on the console
first, and one failed boot still tells what was measured. Both are public.
"""

import base64
import re
from collections import defaultdict
from contextlib import suppress

# The line that ends the start-up. Only after it can a tenant's text be in the guest.
SERVING = "serving"

_BYTES_A_LINE = 570
_LINE = re.compile(r"^otro-evidence (\w+) ([A-Za-z0-9+/=]+)\r?$", re.MULTILINE)


def evidence_lines(**items: bytes) -> list[str]:
    return [
        f"otro-evidence {name} {base64.b64encode(data[at : at + _BYTES_A_LINE]).decode()}"
        for name, data in items.items()
        for at in range(0, len(data), _BYTES_A_LINE)
    ]


def split_evidence(console: str) -> tuple[dict[str, bytes], list[str]]:
    """The evidence by name, and the other lines. Its parser finds an item that the kernel cut."""
    items: dict[str, bytes] = defaultdict(bytes)
    for name, encoded in _LINE.findall(console):
        with suppress(ValueError):
            items[name] += base64.b64decode(encoded)
    return dict(items), [line for line in _LINE.sub("", console).splitlines() if line.strip()]
