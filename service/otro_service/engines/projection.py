"""What both real engines do to a pooled vector, on the device."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file

from otro_service.pooling import Pooling

Projection = Callable[[torch.Tensor], torch.Tensor]


def load_projection(folder: Path, pooling: Pooling, device: torch.device | str) -> Projection:
    layers = torch.nn.Sequential()
    for dense in pooling.layers:
        linear = torch.nn.Linear(
            dense.in_features, dense.out_features, dense.bias, device, torch.float32
        )
        weights = load_file(folder / dense.folder / "model.safetensors")
        linear.load_state_dict({k.removeprefix("linear."): v for k, v in weights.items()})
        layers.extend([linear, getattr(torch.nn, dense.activation)()])

    def project(pooled: torch.Tensor) -> torch.Tensor:
        vectors: torch.Tensor = layers(pooled.float())
        is_normalized = pooling.embedding.normalized
        return torch.nn.functional.normalize(vectors, dim=-1) if is_normalized else vectors

    return project
