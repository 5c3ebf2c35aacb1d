"""What the operator lets the tokenizer use."""

from otro_protocol.configuration import TokenizerBudget
from otro_service.model import StartError

MEGABYTE = 10**6

# It is part of the measured configuration. The host owns the clock and so can steer the tuner, but
# never across these limits.
Budget = TokenizerBudget


class BudgetError(StartError):
    """Rebuilds could not keep up with the engine. The message says what to raise."""
