"""Control tokens in a reply, which must not be confused with the same letters written as text."""

import re
from bisect import bisect_right
from collections.abc import Iterable

from otro_client.searching import any_of
from otro_protocol import automaton

# The guest puts the byte 0xFE before a control token's name, and this is that byte, decoded.
MARK = "\udcfe"
_FIRST_STAND_IN = 0xD800
_SURROGATES = re.compile("[\ud800-\udfff]")


class Controls:
    """Gives each token that occurs in `markers` a stand-in: a surrogate, which no text holds."""

    def __init__(self, tokens: Iterable[str], markers: str, are_marked: bool) -> None:
        self.are_marked = are_marked
        self.tokens = tuple(sorted(filter(None, tokens)))
        self.names = any_of(self.tokens)
        used = sorted(set(self.names.findall(markers))) if are_marked else []
        self._stand_ins = {name: chr(_FIRST_STAND_IN + n) for n, name in enumerate(used)}
        self._named = {stand_in: name for name, stand_in in self._stand_ins.items()}

    def translate(self, marker: str) -> str:
        """As a parser meets it. Other control tokens are dropped, as an older guest drops all."""
        return self.names.sub(lambda name: self._stand_ins.get(name[0], ""), marker)

    def symbols(self, translated: str) -> tuple[int, ...]:
        """As a grammar meets it."""
        symbols: list[int] = []
        for character in translated:
            if name := self._named.get(character):
                symbols.append(automaton.CONTROL)
            symbols += (name or character).encode()
        return tuple(symbols)

    def split(self, text: str, last: bool) -> tuple[list[tuple[str, str]], str]:
        """Pairs of a control token, or "", and the text after it; and a name that is not whole."""
        first, *pieces = text.split(MARK)
        unfinished = ""
        # At the end, it is a stop string that has cut the name short.
        if pieces and self._may_go_on(pieces[-1]) and not (last and pieces[-1] in self.tokens):
            unfinished = MARK + pieces.pop()
        found = ((self.names.match(piece), piece) for piece in pieces)
        pairs = [(name[0], piece[name.end() :]) if name else ("", piece) for name, piece in found]
        return [("", first), *pairs], unfinished

    def read(self, text: str, last: bool) -> tuple[str, str]:
        """The text with stand-ins, and what must wait for more."""
        pairs, unfinished = self.split(text, last)
        return "".join(self._stand_ins.get(name, "") + rest for name, rest in pairs), unfinished

    def _may_go_on(self, begun: str) -> bool:
        later = bisect_right(self.tokens, begun)
        return later < len(self.tokens) and self.tokens[later].startswith(begun)


def has_control(translated: str) -> bool:
    return bool(_SURROGATES.search(translated))


def plain(translated: str) -> str:
    return _SURROGATES.sub("", translated)
