"""Where the operator's files are when no option names them.

A rehearsal has its own tenants and key, so that neither can find its way into a real fleet.
"""

import os
from pathlib import Path

from otro_base.errors import UsageError

TENANTS, KEY, INVENTORY = Path("tenants.toml"), Path("operator.key"), Path("inventory.yml")
REHEARSAL = Path("fleet/rehearsal")


def default(name: Path) -> Path:
    """For `otro tenants`. As with `otro fleet`, no inventory means the rehearsal, if one runs."""
    if INVENTORY.exists() or os.environ.get("OTRO_INVENTORY") or not rehearsal_has_its_own():
        return name
    if (signed := TENANTS.with_suffix(".signed.json")).exists():
        option = "--file" if name == TENANTS else "--operator-key"
        raise UsageError(
            f"there is a rehearsal, and {signed} shows that you have other replicas too",
            f"Give {option} {name} or {option} {REHEARSAL / name}.",
        )
    return REHEARSAL / name


def rehearsal_has_its_own() -> bool:
    """One that release 0.1.0 set up shares the operator's files."""
    return any((REHEARSAL / name).exists() for name in (TENANTS, KEY))
