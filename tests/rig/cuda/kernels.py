"""The operators that only CUDA has, computed on the CPU. Their limits are assertions."""

import torch

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_HALF = (torch.bfloat16, torch.float16)


def install():
    _library.impl("_flash_attention_forward", _flash_forward, "CUDA")
    _library.impl("_flash_attention_backward", _flash_backward, "CUDA")
    _library.impl("addmm.dtype_out", _addmm_into, "CUDA")
    histc = torch.histc  # CUDA's counts integers too.
    torch.histc = lambda values, *a, **k: histc(values.float(), *a, **k).to(values.dtype)


def _addmm_into(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    assert left.dtype == right.dtype in _HALF and total.dtype == out_dtype == torch.float32
    return torch.addmm(total, left.float(), right.float(), beta=beta, alpha=alpha, out=out)


def _flash_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, _debug, **options):
    assert q.dtype == k.dtype == v.dtype in _HALF and not dropout
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert q.shape[2] == k.shape[2] == v.shape[2] <= 256 and q.shape[2] % 8 == 0
    assert cu_q.is_cuda and cu_k.is_cuda and cu_q.dtype == cu_k.dtype == torch.int32
    assert cu_q.diff().max() <= max_q and cu_k.diff().max() <= max_k
    settings = _settings(cu_q, cu_k, causal, options)
    output, lse = aten._scaled_dot_product_flash_attention_for_cpu(*_on_host(q, k, v), **settings)
    return _like(q, output), lse[0].to(q.device), *(q.new_empty(0) for _ in range(3))


def _flash_backward(upstream, q, k, v, output, lse, cu_q, cu_k, _q, _k, _p, causal, *_, **options):
    states, settings = _on_host(upstream, q, k, v, output), _settings(cu_q, cu_k, causal, options)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return tuple(map(_like, (q, k, v), backward(*states, lse.cpu()[None], 0.0, False, **settings)))


def _settings(cu_q, cu_k, causal, options):
    """Turn the documents' bounds into a [queries, keys] mask, aligned at each document's end."""

    def places(bounds):
        documents = torch.repeat_interleave(bounds.cpu().diff())
        return documents, bounds.cpu()[documents + 1] - torch.arange(len(documents))

    (query_document, query_to_end), (key_document, key_to_end) = places(cu_q), places(cu_k)
    behind = key_to_end - query_to_end[:, None]
    visible = key_document == query_document[:, None]
    left, right = options.get("window_size_left", -1), options.get("window_size_right", -1)
    if causal or right >= 0:
        visible &= behind >= (0 if causal else -right)
    if left >= 0:
        visible &= behind <= left
    return {"attn_mask": visible.float().log(), "scale": options.get("scale")}


def _on_host(*states):
    """Turn [tokens, heads, head_dim] into [1, heads, tokens, head_dim], in fp32."""
    return [one.cpu().float().transpose(0, 1)[None] for one in states]


def _like(original, states):
    return states[0].transpose(0, 1).to(original).contiguous()
