"""Moves opaque arrays to the accelerator."""

from typing import Any

import torch
from numpy.typing import NDArray


def upload(array: NDArray[Any], device: torch.device | str) -> torch.Tensor:
    """Copies without waiting for the device."""
    tensor = torch.from_numpy(array.copy())
    if torch.device(device).type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
