"""Chooses the embedded engine's tokens, with vLLM's meaning and order of the parameters."""

import secrets

import torch

from otro_service.engines import Job
from otro_service.engines.steering import upload_biases


class Sampler:
    def __init__(self, job: Job, prompt: torch.Tensor, vocab_size: int) -> None:
        self._sampling = job.sampling
        self._bias = torch.zeros(vocab_size, device=prompt.device)
        if job.biases:
            self._bias.scatter_add_(0, *upload_biases(job.biases, vocab_size, prompt.device))
        self._generated = torch.zeros_like(self._bias)
        self._in_prompt = torch.zeros_like(self._bias).index_fill(0, prompt, 1)
        seed = job.sampling.seed
        self._seeded = None if seed is None else torch.Generator(prompt.device).manual_seed(seed)

    def choose(self, logits: torch.Tensor) -> torch.Tensor:
        """Returns a tensor of one id."""
        logits = self._penalised(logits + self._bias)
        is_greedy = self._sampling.temperature < 1e-5
        token = logits.argmax(0, keepdim=True) if is_greedy else self._draw(logits)
        self._generated[token] += 1
        return token

    def _penalised(self, logits: torch.Tensor) -> torch.Tensor:
        sampling = self._sampling
        seen = self._in_prompt + self._generated > 0
        penalty = torch.where(seen, sampling.repetition_penalty, 1.0)
        logits = torch.where(logits > 0, logits / penalty, logits * penalty)
        logits -= sampling.frequency_penalty * self._generated
        return logits - sampling.presence_penalty * (self._generated > 0)

    def _draw(self, logits: torch.Tensor) -> torch.Tensor:
        sampling = self._sampling
        weights, tokens = (logits / sampling.temperature).softmax(0).sort(descending=True)
        weights *= weights >= sampling.min_p * weights[0]
        if sampling.top_k > 0:
            weights[sampling.top_k :] = 0
        if sampling.top_p < 1:
            total = weights.cumsum(0)
            weights[1:] *= total[:-1] < sampling.top_p * total[-1]
        if self._seeded is None:
            return tokens[_draw_afresh(weights)]
        return tokens[torch.multinomial(weights, 1, generator=self._seeded)]


def _draw_afresh(weights: torch.Tensor) -> torch.Tensor:
    """Asks the OS for each token. On a CPU, torch's generator would keep only 32 bits of a seed."""
    bits = torch.frombuffer(bytearray(secrets.token_bytes(8)), dtype=torch.int64)
    share = (bits.to(weights.device) & (2**53 - 1)).double() / 2**53
    total = weights.double().cumsum(0)
    return (total <= share * total[-1]).sum(0, keepdim=True)
