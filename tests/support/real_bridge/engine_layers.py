"""Transformer Engine's layers in plain torch, under megatron-core's names for them.

They hold one rank's weights at any layout, and compute only where nothing is split.
"""

import torch
from torch import nn
from torch.nn import functional


def _weight(config, *shape):
    return nn.Parameter(torch.empty(shape, dtype=config.params_dtype))


def _normalized(x, weight, bias, eps, config):
    weight = weight + config.layernorm_zero_centered_gamma
    if bias is None:
        return functional.rms_norm(x, weight.shape, weight, eps)
    return functional.layer_norm(x, weight.shape, weight, bias, eps)


def _norm_weights(config, width):
    has_bias = config.normalization == "LayerNorm"
    return _weight(config, width), _weight(config, width) if has_bias else None


class TENorm(nn.Module):
    def __init__(self, config, hidden_size, eps=1e-5, **_):  # the default is megatron-core's
        super().__init__()
        self.config, self.eps = config, eps
        self.weight, self.bias = _norm_weights(config, hidden_size)

    def forward(self, x):
        return _normalized(x, self.weight, self.bias, self.eps, self.config)


class TELinear(nn.Module):
    split_side = None

    def __init__(self, input_size, output_size, *, config, bias, is_expert=False, **options):
        super().__init__()
        self.config, self.skip_bias_add = config, options.get("skip_bias_add")
        shape = [output_size, input_size]
        if self.split_side is not None:
            etp, tp = config.expert_tensor_parallel_size, config.tensor_model_parallel_size
            shape[self.split_side] //= etp if is_expert else tp
        self.out_features, self.in_features = shape
        stacked = options.get("stacked", ())
        self.weight = _weight(config, *stacked, *shape)
        self.bias = _weight(config, *stacked, shape[0]) if bias else None

    def forward(self, x):
        if self.skip_bias_add:
            return functional.linear(x, self.weight), self.bias
        return functional.linear(x, self.weight, self.bias), None


class _SplitLinear(TELinear):
    def __init__(self, *sizes, **options):
        super().__init__(*sizes, parallel_mode=("column", "row")[self.split_side], **options)


class TEColumnParallelLinear(_SplitLinear):
    split_side = 0


class TERowParallelLinear(_SplitLinear):
    split_side = 1


class TELayerNormColumnParallelLinear(_SplitLinear):
    split_side, return_layernorm_output = 0, False

    def __init__(self, input_size, output_size, *, config, eps=None, **options):
        super().__init__(input_size, output_size, config=config, **options)
        self.eps = eps or config.layernorm_epsilon
        self.layer_norm_weight, self.layer_norm_bias = _norm_weights(config, input_size)

    def forward(self, x):
        weights = self.layer_norm_weight, self.layer_norm_bias
        normalized = _normalized(x, *weights, self.eps, self.config)
        output, bias = super().forward(normalized)
        return (output, bias, normalized) if self.return_layernorm_output else (output, bias)


class TEColumnParallelGroupedLinear(_SplitLinear):
    split_side = 0

    def __init__(self, experts, input_size, output_size, **options):
        super().__init__(input_size, output_size, stacked=(experts,), **options)

    def forward(self, x, tokens_per_expert):
        parts = zip(x.split([int(n) for n in tokens_per_expert]), self.weight, strict=True)
        return torch.cat([functional.linear(part, weight) for part, weight in parts]), None


class TERowParallelGroupedLinear(TEColumnParallelGroupedLinear):
    split_side = 1


class TEDotProductAttention(nn.Module):
    def __init__(self, config, layer_number, *_, softmax_scale=None, **__):
        from megatron.core.transformer.utils import is_layer_window_attention

        super().__init__()
        window = config.window_size
        has_window = is_layer_window_attention(window, config.window_attn_skip_freq, layer_number)
        self.window_size = window if has_window else None
        self.softmax_scale = softmax_scale
        if config.softmax_type == "learnable":
            heads = config.num_attention_heads // config.tensor_model_parallel_size
            self.softmax_offset = _weight(config, heads)

    def forward(self, query, key, value, *_, packed_seq_params=None, **__):
        visible = torch.ones(len(query), len(key), dtype=torch.bool).tril()
        if packed_seq_params:  # a pack has no axis for the batch
            ends = packed_seq_params.cu_seqlens_q
            sequence = torch.bucketize(torch.arange(len(query)), ends, right=True)
            visible &= sequence[:, None] == sequence
            query, key, value = (x[:, None] for x in (query, key, value))
        if self.window_size and self.window_size[0] != -1:
            visible = visible.triu(-self.window_size[0])
        by_head = (x.permute(1, 2, 0, 3) for x in (query, key, value))
        mixed = functional.scaled_dot_product_attention(
            *by_head, visible, scale=self.softmax_scale, enable_gqa=True
        )
        return mixed.permute(2, 0, 1, 3).flatten(2)


LAYERS = {name: layer for name, layer in dict(globals()).items() if name.startswith("TE")}
