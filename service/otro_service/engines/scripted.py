"""An engine for testing clients and reply formats: it has no model, and says what a file holds."""

from collections.abc import AsyncGenerator
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import tokenizers

from otro_protocol.wire import ApiError
from otro_service.engines import Job, Step
from otro_service.engines.paced import Pace, PacedEngine
from otro_service.model import ServedModel

_PACE = Pace(step_seconds=1e-3, prompt_token_seconds=5e-6)


class ScriptedEngine(PacedEngine):
    """Answers each job with the text that `replies` holds when the job begins.

    Special tokens in the text act, and the first end token ends it. Grammars are ignored.
    """

    def __init__(self, model: ServedModel, replies: Path) -> None:
        super().__init__(_PACE, self._script, end_id=min(model.end_ids, default=0))
        self._replies, self._end_ids = replies, model.end_ids
        self._tokenizer = tokenizers.Tokenizer.from_file(str(model.folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        if not replies.exists():
            replies.touch()

    def generate(self, job: Job) -> AsyncGenerator[Step]:
        return super().generate(replace(job, unsafe_schema=b"", grammar=b""))

    def _script(self, _prompt: list[int]) -> list[int]:
        try:
            text = self._replies.read_bytes().decode()
        except (OSError, UnicodeError) as error:
            message = f"The scripted engine can't read its replies as UTF-8: {error}"
            raise ApiError(message, status=503, code="engine_failed") from None
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return list(takewhile(lambda token: token not in self._end_ids, ids))
