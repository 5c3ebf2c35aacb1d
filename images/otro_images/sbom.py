"""The software bill of materials, in CycloneDX 1.6. It has no time or serial, so it reproduces."""

import json
from collections.abc import Sequence
from urllib.parse import quote

from otro_images.lock import Package


def sbom(version: str, contents: Sequence[Package], tools: Sequence[Package]) -> bytes:
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {
            "component": {"type": "operating-system", "name": "otro", "version": version},
            "tools": {"components": [_component(package) for package in tools]},
        },
        "components": [_component(package) for package in contents],
    }
    return json.dumps(document, indent=1).encode() + b"\n"


def _component(package: Package) -> dict[str, object]:
    release = f"{quote(package.name)}@{quote(package.version, safe=':')}"
    vendor = "nvidia" if package.archive == "nvidia" else "debian"
    qualifiers = "arch=source&" * package.is_source + "distro=debian-13"
    return {
        "type": "library",
        "name": package.name,
        "version": package.version,
        "purl": f"pkg:pypi/{release}"
        if package.is_wheel
        else f"pkg:deb/{vendor}/{release}?{qualifiers}",
        "hashes": [{"alg": "SHA-256", "content": package.sha256}],
    }
