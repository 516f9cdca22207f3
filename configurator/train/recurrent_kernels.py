"""Plain-torch stand-ins for the kernels of mamba-ssm and flash-linear-attention, for a CPU.

Each takes the arguments that Megatron passes in training, under the kernel's own names.
"""

from typing import Any

import torch
from torch.nn import functional

DELTA_CHUNK = 64  # tokens, as in flash-linear-attention. It changes no result.


def _scan(
    query: torch.Tensor,  # [batch, seq, heads, width], as are the key and the value
    key: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor,  # [batch, seq, heads], as is beta
    chunk: int,
    seq_idx: torch.Tensor | None,  # [batch, seq]: which conversation of a pack each token is in
    beta: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return query_t S_t, where S_t = decay_t S_(t-1) + key_t' u_t, in fp32.

    In Mamba-2 (Dao and Gu, 2024) u is the value. With `beta` it is the gated delta rule's (Yang et
    al., 2024): u_t = beta_t (value_t - decay_t key_t S_(t-1)). Within a chunk both are masked
    attention, so only one state a chunk is kept for the backward pass.
    """

    def chunks(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.split(x.float().transpose(1, 2), chunk, dim=2)

    if seq_idx is not None:  # a decay of 0 empties the state
        is_first = seq_idx.diff(prepend=seq_idx[:, :1]) != 0
        log_decay = log_decay.masked_fill(is_first[..., None], -torch.inf)
    batch, _, heads, width = key.shape
    state = torch.zeros(batch, heads, width, value.shape[-1])
    betas = None if beta is None else iter(chunks(beta[..., None]))
    outputs = []
    for q, k, u, g in zip(*map(chunks, (query, key, value, log_decay[..., None])), strict=True):
        since_start = g.cumsum(2).exp()
        # From token j to token i. A difference of two running sums would lose the small decays.
        between = g.expand(*g.shape[:3], g.shape[2]).tril(-1).cumsum(2).exp().tril()
        if betas:
            b = next(betas)
            # Each u depends on the earlier ones of its chunk: a triangular system.
            u = torch.linalg.solve_triangular(
                b * (k @ k.mT) * between,
                b * (u - since_start * (k @ state)),
                upper=False,
                unitriangular=True,
            )
        outputs.append(since_start * (q @ state) + (q @ k.mT * between) @ u)
        state = since_start[:, :, -1:] * state + (k.mT * between[:, :, -1:]) @ u
    return torch.cat(outputs, dim=2).transpose(1, 2)


def conversation_index(cu_seqlens: torch.Tensor | None) -> torch.Tensor | None:
    """Return the kernels' `seq_idx` for a row whose conversations start at these offsets."""
    return None if cu_seqlens is None else torch.repeat_interleave(cu_seqlens.diff())[None].int()


def _convolve(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, seq_idx: torch.Tensor | None
) -> torch.Tensor:
    """Filter each channel of [batch, seq, channels] over its last few tokens, and apply SiLU."""
    taps = weight.shape[1]
    padded = functional.pad(x.float(), (0, 0, taps - 1, 0))
    windows = padded.unfold(1, taps, 1)
    if seq_idx is not None:
        is_own = functional.pad(seq_idx, (taps - 1, 0)).unfold(1, taps, 1) == seq_idx[..., None]
        windows = windows * is_own[:, :, None]
    filtered = (windows * weight).sum(-1)
    return functional.silu(filtered if bias is None else filtered + bias).to(x.dtype)


def mamba_split_conv1d_scan_combined(
    projected: torch.Tensor,  # [batch, seq, channels]: the gate z, then x, B, C and the step dt
    conv_weight: torch.Tensor,
    conv_bias: torch.Tensor,
    dt_bias: torch.Tensor,
    A: torch.Tensor,
    D: torch.Tensor,
    chunk_size: int,
    headdim: int,
    ngroups: int,
    seq_idx: torch.Tensor | None = None,
    **_: Any,
) -> torch.Tensor:
    """Return the gated output of the Mamba-2 mixer, before its norm."""
    heads = len(A)
    inner = heads * headdim
    z, mixed, dt = torch.split(projected, [inner, len(conv_weight), heads], dim=-1)
    mixed = _convolve(mixed, conv_weight, conv_bias, seq_idx)
    x = mixed[..., :inner].view(*dt.shape, headdim)
    by_group = mixed[..., inner:].view(*dt.shape[:2], 2, ngroups, -1)
    B, C = by_group.repeat_interleave(heads // ngroups, dim=3).unbind(2)
    step = functional.softplus(dt.float() + dt_bias)
    y = _scan(C, B, x * step[..., None], step * A, chunk_size, seq_idx) + x * D.float()[:, None]
    return (y.flatten(2) * functional.silu(z.float())).to(projected.dtype)


def chunk_gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    cu_seqlens: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Return the output, and no final state."""
    output = (
        _scan(q, k, v, g, DELTA_CHUNK, conversation_index(cu_seqlens), beta) * k.shape[-1] ** -0.5
    )
    return output.to(v.dtype), None


def causal_conv1d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    cu_seqlens: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Return the output, and no final state."""
    return _convolve(x, weight, bias, conversation_index(cu_seqlens)), None


def l2norm(x: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    exact = x.float()
    return (exact / (exact.square().sum(-1, keepdim=True) + eps).sqrt()).to(x.dtype)
