"""Why a schema has no automaton."""

from otro_base.errors import OtroError


class SchemaError(OtroError):
    """`path` points to the part of the schema that is at fault, once that is known."""

    def __init__(self, problem: str, path: str = "") -> None:
        super().__init__(problem)
        self.problem, self.path = problem, path


class BeyondAutomataError(SchemaError):
    """The schema is valid, and a grammar that the engine reads might follow it."""


class TooLargeError(BeyondAutomataError):
    pass


def too_many_states() -> TooLargeError:
    return TooLargeError("needs more states than the largest table holds")
