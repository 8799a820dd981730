"""What one would write without this package. A peer maps a case's tensors to its output.

Masks are built once, outside the timed call. Outputs are contiguous, as the next layer needs.
"""

import functools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

GPU_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}


def sdpa_peers(case, device):
    """SDPA on views with the nearest two axes joined, and on contiguous copies."""
    mask = _mask(case, device)
    is_causal = mask.shape[0] == mask.shape[1] > 1 and mask.equal(torch.ones_like(mask).tril())
    masking = {"is_causal": True} if is_causal else {} if mask.all() else {"attn_mask": mask}
    attend = functools.partial(scaled_dot_product_attention, **masking, scale=case.scale)
    peers = {"SDPA": _joined(case, attend)}
    if case.pattern.is_temporal:
        peers["SDPA by token"] = functools.partial(_by_token, attend)
    peers["SDPA on copies"] = _joined(case, lambda *qkv: attend(*(x.contiguous() for x in qkv)))
    return peers


def gpu_peers(case, device):
    """Every back end of SDPA and compiled FlexAttention; for merging, eager and compiled torch."""
    if not case.is_attention:
        eager = functools.partial(case, backend="torch")
        return {"eager torch": eager, "compiled torch": torch.compile(eager, dynamic=False)}
    peers = {
        f"{layout}, {name}": sdpa_kernel(backend)(peer)
        for layout, peer in sdpa_peers(case, device).items()
        for name, backend in GPU_BACKENDS.items()
        if layout != "SDPA on copies"
    }
    return peers | {"FlexAttention": _flex(case, device)}


def _flex(case, device):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = _mask(case, device)

    @functools.cache
    def compiled():
        blocks = create_block_mask(_sight(case, *mask.shape), None, None, *mask.shape, device)
        attend = torch.compile(flex_attention, dynamic=False)
        return functools.partial(attend, block_mask=blocks, scale=case.scale)

    if case.pattern.is_temporal:
        return functools.partial(_by_token, lambda *qkv: compiled()(*qkv))
    return _joined(case, lambda *qkv: compiled()(*qkv))


def _sight(case, queries, keys):
    """The mask as arithmetic on positions, which FlexAttention builds into its kernel."""
    pattern = case.pattern
    tokens = 1 if pattern.is_temporal else case.shape[2]
    window = pattern.window or case.shape[1]
    earliest = -1 if pattern.causal else -window

    def sees(batch, head, query, key):
        age = (query + keys - queries) // tokens - key // tokens
        return (age > earliest) & (age < window) & pattern.sees(query % tokens, key % tokens)

    return sees


def _mask(case, device):
    pattern, (_, frames, tokens, _, _) = case.pattern, case.shape
    in_time = pattern.frame_mask(case.q_frames or frames, frames, device)
    if pattern.is_temporal:
        return in_time
    in_space = pattern.token_mask(tokens, device)
    return in_space if case.operation == "spatial_attention" else torch.kron(in_time, in_space)


def _joined(case, attend):
    axis = 2 if case.pattern.is_temporal else 0 if case.operation == "spatial_attention" else 1

    def peer(tensors):
        q, k, v = (tensors[name].flatten(axis, axis + 1).transpose(1, 2) for name in "qkv")
        return attend(q, k, v).transpose(1, 2).reshape(tensors["q"].shape).contiguous()

    return peer


def _by_token(attend, tensors):
    q, k, v = (tensors[name].permute(0, 2, 3, 1, 4).flatten(0, 1) for name in "qkv")
    out = attend(q, k, v).unflatten(0, (len(tensors["q"]), -1))
    return out.permute(0, 3, 1, 2, 4).contiguous()
