"""Collects GPU evidence from NVIDIA's driver. Needs nvidia-ml-py and no other package."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import pynvml  # type: ignore[import-untyped]

from otro_attestation.gpu.mode import GpuMode
from otro_base.errors import RefusedError, UnavailableError
from otro_base.reasons import Reason

_REMEDY = "Check that the GPU is in CC mode, the driver is loaded and nvidia-persistenced runs."


@contextmanager
def _session(doing: str) -> Iterator[None]:
    """NVML counts initialisations, so this leaves other users in the process undisturbed."""
    try:
        pynvml.nvmlInit()
        try:
            yield
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise UnavailableError(f"NVML can't {doing}: {error}", _REMEDY) from error


def _only_gpu() -> object:
    # The ready state covers all GPUs at once, so a second one would be used unverified.
    count = pynvml.nvmlDeviceGetCount()
    if count != 1:
        reason = Reason.GPU_UNSUPPORTED if count else Reason.GPU_MISSING
        raise RefusedError(reason, f"the guest has {count} GPUs, not one")
    return pynvml.nvmlDeviceGetHandleByIndex(0)


def read_mode() -> GpuMode:
    with _session("read the confidential-compute settings"):
        state = pynvml.nvmlSystemGetConfComputeState()
        settings = pynvml.c_nvmlSystemConfComputeSettings_v1_t()
        pynvml.nvmlSystemGetConfComputeSettings(ctypes.byref(settings))
    # Each is compared with its one safe value: newer drivers add modes that are neither.
    return GpuMode(
        confidential=state.ccFeature == pynvml.NVML_CC_SYSTEM_FEATURE_ENABLED,
        devtools=state.devToolsMode != pynvml.NVML_CC_SYSTEM_DEVTOOLS_MODE_OFF,
        multi_gpu=settings.multiGpuMode != pynvml.NVML_CC_SYSTEM_MULTIGPU_NONE,
        production=state.environment == pynvml.NVML_CC_SYSTEM_ENVIRONMENT_PROD,
    )


def read_report(nonce: bytes) -> bytes:
    if len(nonce) != 32:
        raise ValueError("the GPU's nonce must have 32 bytes")
    with _session("get the attestation report"):
        result = pynvml.nvmlDeviceGetConfComputeGpuAttestationReport(_only_gpu(), nonce)
    return bytes(result.attestationReport)[: result.attestationReportSize]


def read_chain() -> bytes:
    with _session("get the certificate chain"):
        result = pynvml.nvmlDeviceGetConfComputeGpuCertificate(_only_gpu())
    return bytes(result.attestationCertChain)[: result.attestationCertChainSize]


def is_ready() -> bool:
    with _session("read the ready state"):
        state = pynvml.nvmlSystemGetConfComputeGpusReadyState()
    return bool(state == pynvml.NVML_CC_ACCEPTING_CLIENT_REQUESTS_TRUE)


def set_ready() -> None:
    """Lets CUDA use the GPU. Call it only once the GPU's evidence has been verified."""
    read_mode().require_confidential()
    with _session("set the ready state"):
        _only_gpu()
        pynvml.nvmlSystemSetConfComputeGpusReadyState(pynvml.NVML_CC_ACCEPTING_CLIENT_REQUESTS_TRUE)
    if not is_ready():
        raise UnavailableError("the GPU did not become ready", _REMEDY)
