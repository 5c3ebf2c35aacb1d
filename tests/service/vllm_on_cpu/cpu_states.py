"""Plain PyTorch for the layers that keep a state: convolutions, Mamba 2 and gated delta nets."""

from contextlib import suppress
from itertools import pairwise

import torch
from torch.nn.functional import normalize, silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention
from vllm.utils.torch_utils import _resolve_layer_name


def convolve(x, states, weight, bias, activation, slots, *_):
    """One token for each slot."""
    out = torch.zeros_like(x)
    for row, slot in enumerate(slots.flatten().tolist()):
        window = torch.cat([states[slot], x[row].view(-1, 1)], 1)
        states[slot] = window[:, 1:]
        out[row] = (window * weight).sum(1) + (0 if bias is None else bias)
    return silu(out) if activation else out


def mamba_step(state, x, step, decay, into, out_of, skip):
    into, out_of = (t.repeat_interleave(len(x) // len(t), 0)[:, None] for t in (into, out_of))
    state.copy_(state * (step[..., None] * decay).exp() + (step * x)[..., None] * into)
    return (state * out_of).sum(2) + skip * x


def mamba_prefill(out, states, x, steps, decay, into, out_of, skip, gate, starts):
    assert gate is None
    for state, (start, end) in zip(states, pairwise(starts.tolist()), strict=True):
        for t in range(start, end):
            inputs = x[t], steps[t, :, None], decay[:, None, None], into[t], out_of[t]
            out[t] = mamba_step(state, *inputs, skip[:, None])


def mamba_decode(
    states, x, steps, decay, into, out_of, skip, gate, bias, _, slots, to, __, out, *r
):
    assert gate is None
    to = slots if to is None else to
    for t, (source, target) in enumerate(zip(slots.flatten(), to.flatten(), strict=True)):
        states[target] = states[source].clone()
        step = softplus(steps[t] + bias)
        out[t] = mamba_step(states[target], x[t], step, decay, into[t], out_of[t], skip)


def delta_net(mixed, b, a, out, layer_name):
    context = get_forward_context()
    if context.attn_metadata is None:
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    plan, (windows, states) = context.attn_metadata[layer.prefix], layer.kv_cache
    windows, weight = windows.transpose(1, 2), layer.conv1d.weight.flatten(1)
    for n, (start, end) in enumerate(pairwise(plan.non_spec_query_start_loc.tolist())):
        slot = plan.non_spec_state_indices_tensor[n]
        if n >= plan.num_decodes and not plan.has_initial_state[n]:
            windows[slot], states[slot] = 0, 0
        state = states[int(slot)]
        for t in range(start, end):
            x = convolve(mixed[t : t + 1], windows, weight, None, "silu", slot)
            query, key, value = (part[0, 0] for part in layer.rearrange_mixed_qkv(x))
            query, key = (
                normalize(part, dim=1).repeat_interleave(len(value) // len(part), 0)[:, None]
                for part in (query, key)
            )
            state *= (-layer.A_log.exp() * softplus(a[t] + layer.dt_bias)).exp()[:, None, None]
            state += ((value - (state * key).sum(2)) * b[t].sigmoid()[:, None])[..., None] * key
            out[t] = (state * query).sum(2) * key.size(2) ** -0.5


def allowing_no_gate(check):
    def __post_init__(self):
        with suppress(NotImplementedError):
            check(self)

    return __post_init__


def register():
    ops = torch.ops._C
    ops.mamba_chunk_scan_fwd_cpu = mamba_prefill
    ops.selective_state_update_cpu = mamba_decode
    causal_conv1d.causal_conv1d_update_cpu_vec = convolve
    gdn_attention.register_cpu_gdn_attention_ops()
    torch.ops.vllm.cpu_gdn_attention_core = delta_net
    # Nemotron's experts have no gate. The last of vLLM's checks refuses that on a CPU.
    FusedMoEConfig.__post_init__ = allowing_no_gate(FusedMoEConfig.__post_init__)
    CPUUnquantizedExperts._supports_no_act_and_mul = staticmethod(lambda: True)
    CPUUnquantizedExperts._supports_activation = staticmethod(lambda _: True)
