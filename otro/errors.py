"""Errors of the tokenizer. No message ever holds a tenant's text or ids."""


class OtroError(Exception):
    """The base of all of OTRO's errors, in its other packages too."""


class UnsupportedCpuError(OtroError):
    """The CPU lacks an instruction set that the core needs."""


class TokenizerNotFoundError(OtroError, FileNotFoundError):
    """Neither a folder nor the Hub has the tokenizer.json that was asked for."""


class UnsupportedTokenizerError(OtroError, ValueError):
    """The tokenizer.json is damaged, or has a part that can't be run obliviously."""


class TextRefusedError(OtroError, ValueError):
    """The input is malformed or past a limit."""


class TokenizerClosedError(OtroError, RuntimeError):
    """The tokenizer was closed before or during the call."""
