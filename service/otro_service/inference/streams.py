"""The streams that decode one choice. With `min_tokens`, the first is blind to stop strings."""

from collections.abc import Callable, Sequence

from otro import SecretIds, SecretText
from otro.stream import DecodeStream
from otro.tokenizer import CONTEXT_TOKENS


class Streams:
    """Where one takes over from the other depends on the count of tokens alone."""

    def __init__(
        self,
        open_stream: Callable[..., DecodeStream],
        stops: Sequence[SecretText],
        prompt: SecretIds,
        min_tokens: int,
    ) -> None:
        self._open, self._stops, self._latest = open_stream, stops, prompt[-CONTEXT_TOKENS:]
        self._blind_tokens = min_tokens if stops else 0
        self.first = open_stream(stop=stops, after=prompt)
        self.frame_size = self.first.frame_size
        if self._blind_tokens:
            self.first = open_stream(after=prompt)

    def after(self, token: SecretIds) -> DecodeStream | None:
        """The stream for the tokens that follow this one, if that is another."""
        if not self._blind_tokens:
            return None
        self._blind_tokens -= 1
        self._latest = (self._latest + token)[-CONTEXT_TOKENS:]
        return None if self._blind_tokens else self._open(stop=self._stops, after=self._latest)
