"""A vLLM plug-in with plain torch in place of the C++ kernels for the CPU, which its wheel lacks.

The scheduler, the model runner, the models, and every slot and index are vLLM's own. The speed of
this means nothing. Two faults can be turned on: `attention` and `recurrent`.
"""

import functools
from inspect import get_annotations

import torch
import torch.nn.functional as F

from tests.engines.faults import is_broken


@functools.cache
def install():
    from vllm import _cpu_ops, _custom_ops
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    library = torch.library.Library("_C", "FRAGMENT")
    library.define("init_cpu_memory_env(int[] nodes) -> ()")
    library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = store_kv
    _cpu_ops.cpu_attention_with_kv_cache = attend
    _cpu_ops.fused_gdn_gating_cpu = gates
    _cpu_ops.chunk_gated_delta_rule_cpu = delta_prefill
    _cpu_ops.fused_sigmoid_gating_delta_rule_update_spec_cpu = delta_round
    _cpu_ops.cpu_prepack_moe_weight = lambda weight, isa: weight
    _cpu_ops.cpu_fused_moe = experts
    _cpu_ops.cpu_gemm_wna16 = four_bit_linear
    _custom_ops.rms_norm, _custom_ops.rotary_embedding = rms_norm, rotate
    delta_layer.__annotations__ = get_annotations(
        gdn_attention.cpu_gdn_attention_core, eval_str=True
    )
    gdn_attention.cpu_gdn_attention_core = delta_layer
    # With either, it would choose further C++ kernels.
    torch.cpu._is_avx512_bf16_supported = torch.cpu._is_amx_tile_supported = lambda: False

    postprocess = GPUModelRunner.postprocess_sampled

    def breakable(self, idx_mapping, sampled_tokens, num_sampled, num_rejected, *args, **kwargs):
        if is_broken("attention"):  # one rejected token stays in KV
            num_rejected = (num_rejected - 1).clamp(min=0)
        postprocess(self, idx_mapping, sampled_tokens, num_sampled, num_rejected, *args, **kwargs)

    GPUModelRunner.postprocess_sampled = breakable
    return library  # its definitions last only as long as it does


def store_kv(key, value, key_cache, value_cache, slots, isa, **_):
    (rows,) = torch.nonzero(slots[: len(key)] >= 0, as_tuple=True)
    block, place = slots[rows] // key_cache.shape[2], slots[rows] % key_cache.shape[2]
    key_cache[block, :, place], value_cache[block, :, place] = key[rows], value[rows]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **how):
    assert how["alibi_slopes"] is None and how["s_aux"] is None and not how["softcap"]
    starts = query_start_loc.tolist()
    for first, last, length, table in zip(
        starts, starts[1:], seq_lens.tolist(), block_table.long(), strict=False
    ):
        positions = torch.arange(length)
        block, place = table[positions // key_cache.shape[2]], positions % key_cache.shape[2]
        behind = positions[length - (last - first) :, None] - positions
        seen = (behind >= 0) | (not how["causal"])
        if how["sliding_window"] > 0:
            seen &= behind.abs() < how["sliding_window"]
        parts = query[first:last], key_cache[block, :, place], value_cache[block, :, place]
        output[first:last] = F.scaled_dot_product_attention(
            *(part.transpose(0, 1) for part in parts), seen, scale=how["scale"], enable_gqa=True
        ).transpose(0, 1)


def rms_norm(out, values, weight, epsilon):
    if weight.ndim > 1:  # one for each layer
        weight = weight.view(len(weight), *[1] * (values.ndim - 2), -1)
    out.copy_(F.rms_norm(values, values.shape[-1:], eps=epsilon) * weight)


def rotate(positions, query, key, head_size, cos_sin, is_neox):
    assert is_neox and key is None
    heads = query.view(len(positions), -1, head_size)
    turned = torch.complex(*heads.chunk(2, -1)) * torch.complex(
        *cos_sin[positions, None].chunk(2, -1)
    )
    heads.copy_(torch.cat([turned.real, turned.imag], -1))


def experts(out, values, gate_up, down, gate_up_bias, down_bias, weights, chosen, act, isa, skip):
    assert gate_up_bias is None and down_bias is None and act == "silu" and not skip
    gate, up = torch.einsum("ti,teoi->teo", values, gate_up[chosen.long()]).chunk(2, -1)
    inner = F.silu(gate) * up * weights[..., None].to(up.dtype)
    out.copy_(torch.einsum("tei,teoi->to", inner, down[chosen.long()]))


def four_bit_linear(input, q_weight, scales, zeros, bias, **_):
    """`q_weight` has panels of 16 outputs, each with two words for every input."""

    def nibbles(words):
        return (words[..., None] >> 4 * torch.arange(8) & 15).flatten(1)

    codes = nibbles(q_weight.unflatten(1, (-1, 2)).transpose(0, 1).flatten(1))
    codes = codes.unflatten(0, (len(scales), -1)) - (
        8 if zeros is None else nibbles(zeros)[:, None]
    )
    return F.linear(input, (codes * scales[:, None]).flatten(0, 1).T.to(input.dtype), bias)


def delta_layer(mixed_qkv, b, a, core_attn_out, layer_name):
    """vLLM's own code for a gated DeltaNet layer, without its insistence on bfloat16."""
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    context = get_forward_context()
    layer = context.no_compile_layers[gdn_attention._resolve_layer_name(layer_name)]
    if context.attn_metadata and (batch := context.attn_metadata[layer.prefix]).num_actual_tokens:
        sizes = layer.conv1d.weight.size(-1), gdn_attention._conv_buffer_view(layer).size(-1)
        gdn_attention._cpu_gdn_attention_spec_aware(
            layer, batch, mixed_qkv, b, a, core_attn_out, *sizes
        )


def gates(A_log, a, b, dt_bias):
    """The log of each state's decay, and the strength of each write."""
    return -(A_log.exp() * F.softplus(a + dt_bias))[None].float(), b.sigmoid()[None].float()


def _delta_step(state, query, key, value, log_decay, strength):
    """One token for all heads. `state` is [heads, key, value]."""
    query, key = (
        (x / (x.square().sum(-1, True) + 1e-6).sqrt()).repeat_interleave(len(value) // len(x), 0)
        for x in (query, key)
    )
    state = state * log_decay.exp().view(-1, 1, 1)
    surprise = value - torch.einsum("hk,hkv->hv", key, state)
    state = state + torch.einsum("h,hk,hv->hkv", strength, key, surprise)
    return torch.einsum("hk,hkv->hv", query, state) / key.shape[1] ** 0.5, state


def delta_prefill(
    query, key, value, g, beta, initial_state, cu_seqlens, initial_state_indices, **how
):
    out, offsets = torch.empty_like(value), how.get("checkpoint_offsets")
    for row, slot in enumerate(initial_state_indices.tolist()):
        for count, at in enumerate(range(cu_seqlens[row], cu_seqlens[row + 1]), 1):
            inputs = (each[0, at] for each in (query, key, value, g, beta))
            out[0, at], initial_state[slot] = _delta_step(initial_state[slot], *inputs)
            if offsets is not None and offsets[row] == count:
                initial_state[how["checkpoint_slots"][row]] = initial_state[slot]
    return out, None


def delta_round(A_log, dt_bias, q, k, v, a, b, initial_state_source, cu_seqlens, **how):
    """Starts from the state after the last accepted token, and keeps one after each new token."""
    (log_decay,), (strength,) = gates(A_log, a, b, dt_bias)
    out, states = torch.empty_like(v), initial_state_source
    for row, slots in enumerate(how["spec_state_indices"].tolist()):
        accepted = 1 if is_broken("recurrent") else int(how["num_accepted_tokens"][row])
        state = states[slots[accepted - 1]]
        for slot, at in zip(slots, range(cu_seqlens[row], cu_seqlens[row + 1]), strict=False):
            out[at], state = _delta_step(state, q[at], k[at], v[at], log_decay[at], strength[at])
            states[slot] = state
    return out
