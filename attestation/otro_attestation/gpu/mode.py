"""The GPU's confidential-compute settings.

The GPU's signed report does not hold them. They count because measured code reads them from the
driver and the TDX quote covers the result.
"""

from dataclasses import dataclass

from otro_base.errors import RefusedError
from otro_base.reasons import Reason


@dataclass(frozen=True)
class GpuMode:
    confidential: bool
    devtools: bool
    multi_gpu: bool
    production: bool

    def require_confidential(self) -> None:
        if self.multi_gpu:
            raise RefusedError(Reason.GPU_UNSUPPORTED, "the GPU is in a multi-GPU mode")
        if not self.confidential:
            raise RefusedError(Reason.GPU_CC_OFF, "the GPU's confidential-compute mode is off")
        if self.devtools:
            raise RefusedError(Reason.GPU_DEVTOOLS_ON, "the GPU is in DevTools mode")
        if not self.production:
            raise RefusedError(Reason.GPU_UNSUPPORTED, "the driver's environment is not production")
