"""Transformer Engine's layers as weights without a forward pass. Only for worker.py.

With them, Megatron builds from the specs that a job on GPUs uses.
"""

import contextlib
import importlib
import importlib.util
import sys
from unittest import mock

import torch
from megatron.core import parallel_state
from megatron.core.extensions import transformer_engine
from megatron.core.transformer.utils import is_layer_window_attention
from megatron.core.utils import divide
from torch import nn


def weights(*shape):
    return nn.Parameter(torch.empty(shape))


def tp_size(is_expert):
    if is_expert:
        return parallel_state.get_expert_tensor_parallel_world_size()
    return parallel_state.get_tensor_model_parallel_world_size()


class TENorm(nn.Module):
    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__()
        self.weight = weights(hidden_size)
        self.bias = weights(hidden_size) if config.normalization == "LayerNorm" else None


class TELinear(nn.Module):
    mode = None

    def __init__(self, input_size, output_size, *, bias, is_expert=False, copies=1, **options):
        super().__init__()
        mode = self.mode or options["parallel_mode"]
        if mode == "row":
            input_size = divide(input_size, tp_size(is_expert))
        if mode == "column":
            output_size = divide(output_size, tp_size(is_expert))
        self.weight = weights(copies * output_size, input_size)
        self.bias = weights(copies * output_size) if bias else None
        self.use_bias = bias


class TEColumnParallelLinear(TELinear):
    mode = "column"


class TERowParallelLinear(TELinear):
    mode = "row"


class TELayerNormColumnParallelLinear(TEColumnParallelLinear):
    def __init__(self, input_size, output_size, *, config, **options):
        super().__init__(input_size, output_size, **options)
        self.norm = TENorm(config, input_size)


class TEColumnParallelGroupedLinear(TEColumnParallelLinear):
    def __init__(self, num_gemms, input_size, output_size, **options):
        super().__init__(input_size, output_size, copies=num_gemms, **options)


class TERowParallelGroupedLinear(TEColumnParallelGroupedLinear):
    mode = "row"


class TEDotProductAttention(nn.Module):
    def __init__(self, config, layer_number, softmax_scale=None, **_):
        super().__init__()
        self.softmax_scale = softmax_scale or config.kv_channels**-0.5
        sliding = config.window_size, config.window_attn_skip_freq, layer_number
        self.window = config.window_size[0] + 1 if is_layer_window_attention(*sliding) else None
        if config.softmax_type == "learnable":
            self.softmax_offset = weights(divide(config.num_attention_heads, tp_size(False)))


class GatedNorm(nn.Module):
    """mamba-ssm's norm."""

    def __init__(self, width, **_):
        super().__init__()
        self.weight = weights(width)


LAYERS = {name: x for name, x in vars().copy().items() if name.startswith("TE")}
# Modules that look for a package as they are imported, and what they would then have.
_WITH_ENGINE = (
    "extensions.transformer_engine_spec_provider",
    "models.gpt.gpt_layer_specs",
    "models.gpt.moe_module_specs",
    "models.gpt.experimental_attention_variant_module_specs",
    "transformer.experimental_attention_variant.absorbed_mla",
    "transformer.mla_qk_norm_config",
    "transformer.moe.experts",
    "transformer.moe.moe_layer",
    "transformer.multi_latent_attention",
    "transformer.multi_token_prediction",
)
_WITH_KERNELS = ("ssm.mamba_mixer", "ssm.gated_delta_net")


def _loaded(names):
    for name in names:
        with contextlib.suppress(ModuleNotFoundError):  # not in this release
            yield importlib.import_module(f"megatron.core.{name}")


@contextlib.contextmanager
def installed():
    """Pose as a node that has Transformer Engine, mamba-ssm and flash-linear-attention."""
    from megatron.core.extensions.transformer_engine_spec_provider import TESpecProvider

    engine = LAYERS | {"HAVE_TE": True, "TESpecProvider": TESpecProvider}
    engine |= dict.fromkeys(("Fp8Padding", "Fp8Unpadding", "set_save_original_input"), mock.Mock())
    changes = {module: dict(engine) for module in _loaded(_WITH_ENGINE)}
    list(_loaded(_WITH_KERNELS))
    replaced = LAYERS | {
        "is_te_min_version": lambda *_, **__: True,
        "ExtendedRMSNorm": GatedNorm,
        "is_inference_column_parallel_linear": lambda _: False,
        "chunk_gated_delta_rule": mock.sentinel.kernel,
        "get_cuda_rng_tracker": mock.MagicMock,
        **dict.fromkeys(("HAVE_MAMBA_SSM", "HAVE_FLA"), True),
    }
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core."):
            own = {x: replaced[x] for x in replaced.keys() & vars(module).keys()}
            changes[module] = changes.get(module, {}) | own
    with contextlib.ExitStack() as stack:
        # Some specs have the stock norm as a default value.
        norm = transformer_engine.TENorm
        stack.enter_context(mock.patch.object(norm, "__new__", lambda _, *x, **y: TENorm(*x, **y)))
        for module, values in changes.items():
            if values:
                stack.enter_context(mock.patch.multiple(module, create=True, **values))
        yield


def stock_spec(module_name, name):
    """Return a spec that its module makes as it is imported, made again from these layers."""
    found = importlib.util.find_spec(module_name)
    module = importlib.util.module_from_spec(found)
    found.loader.exec_module(module)
    return getattr(module, name)
