"""What a verification has established so far, for people and for programs."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Check(NamedTuple):
    component: str
    detail: str
    # True if the check holds only through an exception or a bypass that the caller chose.
    waived: bool = False


class Caveat(NamedTuple):
    """A risk that remains although no check failed and none was waived."""

    code: str
    component: str
    detail: str


@dataclass
class Checklist:
    """Filled as a verification proceeds. It explains an outcome and never decides one."""

    checks: list[Check] = field(default_factory=list)
    facts: dict[str, object] = field(default_factory=dict)
    warnings: list[Caveat] = field(default_factory=list)

    def passed(self, component: str, detail: str) -> None:
        self.checks.append(Check(component, detail))

    def waived(self, component: str, detail: str) -> None:
        self.checks.append(Check(component, detail, waived=True))

    def warn(self, caveat: Caveat) -> None:
        self.warnings.append(caveat)
