"""vLLM, the production engine."""

import os
import secrets
import struct
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any

# vLLM reads these as it is imported. It must not fork a process that has the tokenizer's threads.
os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_WORKER_MULTIPROC_METHOD="spawn")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")

from vllm import AsyncEngineArgs, SamplingParams
from vllm.exceptions import VLLMClientError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from otro_protocol import wire
from otro_service.engines import Job, Step, check_prompt, schema_refused
from otro_service.engines.shifted import SHIFT, shift, unshift
from otro_service.model import ServedModel


class VllmEngine:
    def __init__(self, model: ServedModel) -> None:
        self._end_ids, self._vocab_size = sorted(model.end_ids), model.vocab_size
        # vLLM loads its own tokenizer for the vocabulary that grammars need. It is given no text.
        arguments = AsyncEngineArgs(
            model=str(model.folder),
            max_model_len=model.card.context_length,
            max_logprobs=wire.MAX_TOP_LOGPROBS,
            enable_prefix_caching=True,
            disable_log_stats=True,
            worker_extension_cls="otro_service.engines.vllm_plugin.ShiftedIds",
        )
        self._llm = AsyncLLM.from_engine_args(arguments)
        # vLLM's range check branches on each id. `check_prompt` takes its place.
        self._llm.renderer.validate_token_ids = lambda _: None

    @property
    def alive(self) -> bool:
        return not self._llm.errored

    @property
    def running_jobs(self) -> int:
        return int(self._llm.get_num_unfinished_requests())

    async def generate(self, job: Job) -> AsyncGenerator[Step]:
        check_prompt(job, self._vocab_size)
        prompt = tokens_input(shift(job.prompt), cache_salt=job.cache_salt.hex())
        try:
            outputs = self._llm.generate(prompt, self._parameters(job), secrets.token_hex(16))
            async with aclosing(outputs):
                async for output in outputs:
                    for step in _steps(output):
                        yield step
        except EngineDeadError:
            raise wire.engine_failed() from None
        except (VLLMClientError, UnicodeDecodeError):
            refused = wire.ApiError("The engine refused these sampling parameters.")
            raise (schema_refused() if job.unsafe_schema else refused) from None

    def close(self) -> None:
        self._llm.shutdown()

    def _parameters(self, job: Job) -> SamplingParams:
        schema = wire.unpad(job.unsafe_schema)
        return SamplingParams(
            **job.sampling.model_dump(),
            max_tokens=job.max_tokens,
            stop_token_ids=[] if job.sampling.ignore_eos else list(self._end_ids),
            logit_bias=dict(wire.BIAS.iter_unpack(job.biases)) or None,
            logprobs=job.top_logprobs,
            flat_logprobs=True,
            structured_outputs=StructuredOutputsParams(json=schema) if schema else None,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )


def _steps(output: Any) -> Iterator[Step]:
    """vLLM merges the outputs that its reader has not yet taken."""
    (sequence,) = output.outputs
    if sequence.finish_reason not in (None, "stop", "length"):
        raise wire.engine_failed()
    for position, token in enumerate(sequence.token_ids):
        if token < SHIFT:  # The plugin has missed a path, and ids are showing.
            raise wire.engine_failed()
        candidates, logprobs = None, b""
        if flat := sequence.logprobs:
            row = slice(flat.start_indices[position], flat.end_indices[position])
            candidates = unshift(flat.token_ids[row])
            logprobs = struct.pack(f"<{len(candidates)}f", *flat.logprobs[row])
        finish = sequence.finish_reason if position == len(sequence.token_ids) - 1 else None
        cached = output.num_cached_tokens or 0
        yield Step(unshift([token]), finish, cached, candidates, logprobs)
