"""The most that the production engine takes on in one step. The tuner plans for the same."""

MAX_STREAMS = 256
MAX_TOKENS_A_STEP = 8192
