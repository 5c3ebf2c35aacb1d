"""Has vLLM's engine process work on shifted ids, from its socket to the model runner and back.

It also gives unseeded requests their randomness, keeps vLLM to kernels that come compiled, and
hooks in `vllm_padding`.

vLLM loads this as a worker extension, and does not start if that fails. Each change wraps a name
of the one release that the `vllm` extra pins.
"""

import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import vllm
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.pool.pooling_runner import PoolingRunner
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

from otro_protocol.architectures import READ_IN
from otro_service.engines import vllm_padding
from otro_service.engines.projection import Projection, load_projection
from otro_service.engines.shifted import SHIFT, unshift_to_array
from otro_service.engines.vllm_steering import Extras, Steering
from otro_service.model import read_settings
from otro_service.pooling import read_pooling

RELEASE = READ_IN["vllm"]
_IN_THE_SCHEDULERS_PROCESS = ("uni", "vllm.v1.executor.uniproc_executor.UniProcExecutor")


class ShiftedIds:
    def init_worker_extension(self: Any) -> None:
        if vllm.__version__ != RELEASE:
            raise RuntimeError(f"OTRO hides ids in vLLM {RELEASE} only, not {vllm.__version__}.")
        backend = self.vllm_config.parallel_config.distributed_executor_backend
        if backend not in _IN_THE_SCHEDULERS_PROCESS:
            raise RuntimeError("OTRO needs vLLM's scheduler and its one worker in one process.")
        if not isinstance(self.model_runner, GPUModelRunner):
            raise RuntimeError(f"OTRO cannot hide ids in {type(self.model_runner).__name__}.")
        install()

    def can_pad_prompts(self: Any) -> bool:
        return vllm_padding.can_pad(self.model_runner)


def install() -> None:
    # These import much of vLLM, which must have chosen its platform first.
    from vllm.model_executor.layers.pooler.seqwise import poolers
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.structured_output import StructuredOutputManager

    _use_compiled_kernels()
    _wrap(Scheduler, "add_request", _seed_request)
    _wrap(Scheduler, "add_request", _seal_extras)
    _wrap(Sampler, "__init__", _steer_first)
    _wrap(GPUModelRunner, "add_requests", vllm_padding.add_requests)
    _wrap(GPUModelRunner, "prepare_attn", vllm_padding.prepare_attn)
    _wrap(GPUModelRunner, "sample", vllm_padding.sample)
    _wrap(PoolingRunner, "add_request", _pool_without_ids)
    _wrap(poolers, "_load_st_projector", lambda _: _projection)
    _wrap(RequestState, "add_request", _add_request)
    _wrap(AsyncOutput, "__init__", _copy_output)
    _wrap(StructuredOutputManager, "accept_tokens", _accept_tokens)
    _wrap(vllm.SamplingParams, "stop_token_ids_set", lambda _: property(_end_ids))


def _wrap(owner: object, name: str, wrapper: Callable[[Any], object]) -> None:
    setattr(owner, name, wrapper(getattr(owner, name)))


def _use_compiled_kernels() -> None:
    """No setting turns off FlashInfer and Humming for all kinds of weights.

    vLLM then chooses as it does on a machine without nvcc, and on GPUs before Hopper.
    """
    from vllm.model_executor.layers.quantization.utils.humming import priority
    from vllm.utils import flashinfer

    _wrap(priority, "_HUMMING_PREFERRED_CAPABILITIES", lambda _: frozenset())
    _wrap(flashinfer, "_flashinfer_nvcc_path", lambda _: lambda: None)
    for name, function in vars(flashinfer).items():
        if name.startswith(("has_", "is_")) and hasattr(function, "cache_clear"):
            function.cache_clear()


def _seed_request(original: Callable[..., None]) -> Callable[..., None]:
    """vLLM would take the seed from a generator that starts alike at every boot."""

    def add_request(self: object, request: Any) -> None:
        if request.sampling_params and request.sampling_params.seed is None:
            request.sampling_params.seed = _fresh_seed()
        original(self, request)

    return add_request


def _fresh_seed() -> object:
    """An array without dimensions, which vLLM only copies into its own for the GPU.

    The size of a Python int, and of its msgpack, follows its value, so the seed is made past the
    socket and is never one. NumPy would make an int of one of its scalars to store it.
    """
    return np.frombuffer(secrets.token_bytes(8), np.int64).reshape(())


def _seal_extras(original: Callable[..., None]) -> Callable[..., None]:
    def add_request(self: object, request: Any) -> None:
        if request.sampling_params:
            Extras.seal(request.sampling_params)
        original(self, request)

    return add_request


def _steer_first(original: Callable[..., None]) -> Callable[..., None]:
    """Biases come before the penalties, as vLLM's own do."""

    def create(self: Any, *arguments: object, **options: object) -> None:
        original(self, *arguments, **options)
        self.logits_processors.sort(key=lambda processor: not isinstance(processor, Steering))

    return create


def _pool_without_ids(original: Callable[..., None]) -> Callable[..., None]:
    """None of our poolers reads them. One that did, on the CPU, would now fail."""

    def add_request(self: object, name: str, slot: int, parameters: object, _ids: object) -> None:
        original(self, name, slot, parameters, None)

    return add_request


def _projection(model_config: Any) -> Projection:
    """vLLM's own loader goes on without a layer that it can't read."""
    folder = Path(model_config.model)
    pooling = read_pooling(folder, read_settings(folder / "config.json"))
    assert pooling
    return load_projection(folder, pooling, torch.get_default_device())


def _add_request(original: Callable[..., None]) -> Callable[..., None]:
    """The ids go on to the accelerator as one array, and are never ints again."""

    def add_request(self: object, *, all_token_ids: list[int], **rest: object) -> None:
        original(self, all_token_ids=unshift_to_array(all_token_ids), **rest)

    return add_request


def _copy_output(original: Callable[..., None]) -> Callable[..., None]:
    """Shifts on the accelerator. The model runner goes on with its own, unshifted tensor."""

    def copy_output(self: object, *, sampler_output: Any, **rest: Any) -> None:
        prompts = rest["model_runner_output"].prompt_logprobs_dict
        prompts.update({name: _shift_logprobs(scores) for name, scores in prompts.items()})
        logprobs = _shift_logprobs(sampler_output.logprobs_tensors)
        sampled = sampler_output.sampled_token_ids | SHIFT
        shifted = replace(sampler_output, sampled_token_ids=sampled, logprobs_tensors=logprobs)
        original(self, sampler_output=shifted, **rest)

    return copy_output


def _shift_logprobs(logprobs: Any) -> Any:
    if logprobs is None:
        return None
    return logprobs._replace(
        logprob_token_ids=logprobs.logprob_token_ids | SHIFT,
        # Nothing reads the rank of the chosen token, and it would be a small int.
        selected_token_ranks=torch.ones_like(logprobs.selected_token_ranks),
    )


def _accept_tokens(original: Callable[..., bool]) -> Callable[..., bool]:
    """vLLM's own grammars need the real ids, which is why a schema for them is unsafe."""

    def accept_tokens(self: object, request: Any, ids: list[int]) -> bool:
        if request.use_structured_output:
            ids = unshift_to_array(ids).tolist()
        return original(self, request, ids)

    return accept_tokens


def _end_ids(parameters: Any) -> list[int]:
    """A list is searched from end to end. vLLM's set would be probed at the id's lowest bits."""
    return [end | SHIFT for end in parameters.stop_token_ids]
