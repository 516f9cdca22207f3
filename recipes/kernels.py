"""The kernels and overlaps of a job under Megatron. Rules, costs and engines all read them here."""

import functools
from dataclasses import replace
from typing import Any

from configurator.errors import shown
from configurator.recipes.layers import DENSE, layer_kinds, mtp_kinds
from configurator.recipes.muon import muon_refusals, overlaps_gradients
from configurator.recipes.schema import Kernels, Model, Recipe

MAX_FUSED_HEAD_DIM = 256
_MAX_CUDNN_HEAD_DIM = 128  # on every GPU that has the kernel
_MAX_FLASH_HEAD_DIM = 192  # likewise
_DEEPSEEK_HEADS = (192, 128)  # of queries and of values
# Transformer Engine's reduce-scatter cuts a row into 4 parts, and moves each in lines of 8 values.
TP_OVERLAP_HIDDEN_MULTIPLE = 4 * 8
MXFP8_BLOCK, MXFP8_TILE = 32, 128  # values that share a scale, and the side of a tile of blocks
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
EXPANDABLE_SEGMENTS = "expandable_segments:True"
# Flags of Megatron-LM that share GPU memory with another process or with NCCL.
_NEED_FIXED_SEGMENTS = ("--async-save", "--use-nccl-ub")
_SET_BY_NEW_PLANS = ("fp8_recipe", "expandable_segments")
# What a job on GPUs can run in place of its usual choice. Any switch can also be turned off.
_ALTERNATIVES = {"fused": ("flash", "unfused"), "flash": ("unfused",), "ring": ("all_to_all",)}


def _has_unequal_heads(model: Model) -> bool:
    latent = model.latent_attention
    return latent is not None and latent.value_dim != model.head_dim


def _cudnn_runs(recipe: Recipe) -> bool:
    """Return whether cuDNN trains these heads, by fused_attn.cpp of Transformer Engine 2.12."""
    model, gpu = recipe.model, recipe.cluster.gpu
    latent, is_hopper = model.latent_attention, gpu.generation == "hopper"
    widths = model.head_dim, latent.value_dim if latent else model.head_dim
    if widths[1] % 8 or (model.window_at(recipe.training.seq) and model.score_dropout):
        return False
    if widths == _DEEPSEEK_HEADS:
        return is_hopper or gpu.is_blackwell
    is_faulty = _has_unequal_heads(model) and min(widths) >= _MAX_CUDNN_HEAD_DIM
    return max(widths) <= (
        MAX_FUSED_HEAD_DIM if is_hopper and not is_faulty else _MAX_CUDNN_HEAD_DIM
    )


def _flash_runs(recipe: Recipe) -> bool:
    """Return whether Transformer Engine 2.12 lets FlashAttention 2 train these heads."""
    model, gpu = recipe.model, recipe.cluster.gpu
    # Compute capability 8.0, 9.0 or 10.0. Of Ampere, only the A100 has NVLink.
    takes_widest = gpu.generation in ("hopper", "blackwell", "other") or (
        gpu.generation == "ampere" and gpu.link == "nvlink"
    )
    fits = takes_widest or model.head_dim <= _MAX_FLASH_HEAD_DIM
    return fits and not (model.attention_sinks or _has_unequal_heads(model))


def _has_recent_attention(model: Model) -> bool:
    """Return whether the model has latent attention, attention sinks or an attention gate."""
    return bool(model.latent_attention or model.attention_sinks or model.attention_gate)


def gpu_attention(recipe: Recipe) -> str:
    """Return the fastest attention kernel that is sure to run the job on its GPU."""
    model, training, gpu = recipe.model, recipe.training, recipe.cluster.gpu
    # Fused kernels need 16-bit inputs and Ampere, and are not sure to train a position bias.
    if (
        training.precision == "fp32"
        or gpu.generation == "volta"
        or model.position == "relative"
        or model.head_dim % 8
        or model.head_dim > MAX_FUSED_HEAD_DIM
    ):
        return "unfused"
    # cuDNN takes packed sequences only on compute capability 9 and 10 (Blackwell with NVLink).
    takes_packs = gpu.generation == "hopper" or (gpu.is_blackwell and gpu.link == "nvlink")
    if training.is_on_chats and not takes_packs:
        return "flash" if _flash_runs(recipe) else "unfused"
    if _has_recent_attention(model):
        return "fused" if _cudnn_runs(recipe) else "flash" if _flash_runs(recipe) else "unfused"
    needs_flash = model.head_dim > _MAX_CUDNN_HEAD_DIM or model.window_at(training.seq)
    return "flash" if needs_flash else "fused"


def sparse_attention_needs(recipe: Recipe) -> list[str]:
    """Return the requirements of Megatron's sparse-attention kernels that the job fails.

    Without them Megatron silently falls back on an fp32 score for every pair of tokens.
    """
    model, gpu = recipe.model, recipe.cluster.gpu
    latent, indexer = model.latent_attention, model.indexer
    if not (latent and indexer):
        return []
    keys = min(indexer.top_k, recipe.training.seq)
    needs = {
        "Hopper or Blackwell": gpu.generation == "hopper" or gpu.is_blackwell,
        "bf16 or fp8": recipe.training.precision in ("bf16", "fp8"),
        "kv_rank=512 and rope_dim=64": (latent.kv_rank, latent.rope_dim) == (512, 64),
        "a power of two for model.heads": model.heads.bit_count() == 1,
        "an indexer of 32 or 64 heads of 128": indexer.heads in (32, 64)
        and indexer.head_dim == 128,
        "a power of two from 64 for the lesser of seq and the indexer's top_k": keys >= 64
        and keys.bit_count() == 1,
        "a model without dropout of scores, biases or a gated delta net": not (
            model.score_dropout or model.ffn_bias or model.gated_delta
        ),
    }
    return [need for need, is_met in needs.items() if not is_met]


def sparse_attention_kernel(recipe: Recipe) -> str | None:
    """Return Megatron's backend for an indexer, as Megatron-Bridge's recipes of GLM-5 choose it."""
    if not recipe.model.indexer or sparse_attention_needs(recipe):
        return None
    return "cudnn" if recipe.cluster.gpu.is_blackwell else "tilelang"


def _fuses_activation(recipe: Recipe) -> bool:
    model, engine = recipe.model, recipe.launch.engine
    if engine == "megatron-core" and recipe.cluster.gpu.is_cpu:
        return False
    if model.gated and model.activation == "silu":
        return not (model.glu_clamp or model.glu_offset)  # the kernel of 0.16 ignores a clamp
    if model.gated and model.activation == "quick_gelu":
        # Only routed experts have this kernel, and Megatron-LM asks for it only with biases.
        all_routed = all(kind.ffn != DENSE for kind in (*layer_kinds(model), *mtp_kinds(model)))
        has_kernel = all_routed and not (model.shared_expert_ffn or recipe.cluster.gpu.is_cpu)
        return has_kernel and model.ffn_bias and not model.router.weighs_input
    if engine == "megatron-lm":  # it runs GELU for any plain activation that it has no flag for
        is_gelu = not model.gated and model.activation != "relu2"
    else:
        is_gelu = model.activation.startswith("gelu")
    has_kernel = model.ffn_bias or (model.gated and engine == "bridge")
    return is_gelu and has_kernel and not model.experts


def _has_rope_kernel(recipe: Recipe) -> bool:
    """Return whether RoPE can be fused. Latent attention's kernel is Triton's, and for YaRN."""
    model, scaling = recipe.model, recipe.model.rope_scaling
    latent, has_yarn = model.latent_attention, scaling is not None and scaling.kind == "yarn"
    if not latent:  # the kernel for packed sequences drops YaRN's attention factor
        return not (has_yarn and recipe.training.is_on_chats)
    widths = model.head_dim - latent.rope_dim, latent.rope_dim, latent.value_dim
    fits_triton = all(width >= 4 and width.bit_count() == 1 for width in widths)
    return fits_triton and has_yarn and not model.indexer


def _overlaps_tp(recipe: Recipe) -> bool:
    # The user buffers are bf16, hold one dense layer's shapes and rely on NVLink multicast.
    model, gpu = recipe.model, recipe.cluster.gpu
    fp8_recipe = recipe.kernels.fp8_recipe if recipe.training.precision == "fp8" else None
    return (
        (gpu.generation == "hopper" or gpu.is_blackwell)
        and gpu.link == "nvlink"
        and recipe.training.precision in ("bf16", "fp8")
        # They take no blockwise fp8, and MXFP8 only in whole tiles of its scales.
        and fp8_recipe != "blockwise"
        and not (fp8_recipe == "mxfp8" and model.hidden % MXFP8_TILE)
        and model.architecture == "decoder"
        and model.hidden % TP_OVERLAP_HIDDEN_MULTIPLE == 0
        and not (model.experts or model.mtp_layers or model.hybrid_pattern)
        and not (model.latent_attention or model.gated_delta or model.attention_gate)
        # Adapters would gather their input a second time. Bridge's LoRA recipes have it off.
        and recipe.training.mode != "lora"
    )


def allocator_settings(recipe: Recipe) -> str | None:
    """Return the settings of torch's allocator in the recipe's own environment, if it has any."""
    env = recipe.launch.env
    return next((env[name] for name in ALLOCATOR_VARIABLES if name in env), None)


def _usual(recipe: Recipe) -> dict[str, Any]:
    """Return the default kernel choices for the job, with None for those that do not apply.

    Stored recipes rely on these. A better default for new plans is to be set in their `kernels`.
    """
    if not recipe.launch.runs_megatron:
        return vars(Kernels())
    model, gpu = recipe.model, recipe.cluster.gpu
    on_gpu = not gpu.is_cpu
    # On a CPU our trainer has torch's fused kernel, and Megatron-LM has none.
    cpu_attention = "fused" if recipe.launch.engine == "megatron-core" else "unfused"
    ring_cannot = model.window_at(recipe.training.seq) or model.attention_sinks
    expands = recipe.launch.engine == "bridge"  # its base recipes have always turned them on
    if (allocator := allocator_settings(recipe)) is not None:
        expands = EXPANDABLE_SEGMENTS in allocator
    expert_kernels = gpu.generation not in ("volta", "cpu") if model.experts else None
    return {
        "attention": gpu_attention(recipe) if on_gpu else cpu_attention,
        "context_exchange": ("all_to_all" if ring_cannot else "ring") if on_gpu else None,
        "fused_activation": _fuses_activation(recipe),
        # Megatron's grouped experts refuse to have biases fused with dropout.
        "fused_bias_dropout": (on_gpu or recipe.launch.engine != "megatron-core")
        and not (model.experts and model.ffn_bias),
        "fused_rope": on_gpu and _has_rope_kernel(recipe) if model.position == "rope" else None,
        "grouped_gemm": expert_kernels,
        "fused_permute": expert_kernels,
        "fp8_recipe": "tensorwise" if recipe.training.precision == "fp8" else None,
        "tp_overlap": _overlaps_tp(recipe),
        # On a CPU it gains nothing, but a rehearsal then has the buckets of the real job.
        "dp_overlap": overlaps_gradients(recipe),
        "expandable_segments": (on_gpu and expands) or None,
    }


def _own_choices(recipe: Recipe, usual: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe's kernel choices that differ from the defaults."""
    stored = vars(recipe.kernels)
    return {name: x for name, x in stored.items() if x is not None and x != usual[name]}


def _can_run(recipe: Recipe, name: str, choice: Any, usual: Any) -> bool:
    model = recipe.model
    if name == "fp8_recipe":
        return usual is not None
    if name == "expandable_segments":
        has_allocator = recipe.launch.runs_megatron and not recipe.cluster.gpu.is_cpu
        return has_allocator and allocator_settings(recipe) is None
    if usual is True:
        return not (name == "grouped_gemm" and model.hybrid_pattern)  # its spec has no other
    if choice == "flash" and _has_recent_attention(model) and not _flash_runs(recipe):
        return False
    if choice == "all_to_all" and _has_unequal_heads(model):
        return False
    return choice in _ALTERNATIVES.get(usual, ()) and not recipe.cluster.gpu.is_cpu


def kernels_of(recipe: Recipe) -> Kernels:
    """Return the kernels that the job runs: the recipe's choices where possible, else defaults."""
    usual = _usual(recipe)
    own = _own_choices(recipe, usual)
    chosen = usual | {name: x for name, x in own.items() if _can_run(recipe, name, x, usual[name])}
    return _checked(tuple(chosen.items()))


@functools.cache
def _checked(choices: tuple[tuple[str, Any], ...]) -> Kernels:
    return Kernels(**dict(choices))


def with_only_own_kernels(recipe: Recipe) -> Recipe:
    """Unset the kernel choices that equal the defaults, so that they follow a new GPU or engine."""
    return replace(recipe, kernels=Kernels(**_own_choices(recipe, _usual(recipe))))


def _has_mxfp8_shapes(recipe: Recipe) -> bool:
    """Return whether both sides of every matrix, and a sequence, are whole blocks of MXFP8."""
    model, training = recipe.model, recipe.training
    sides = [training.seq, training.decoder_seq, model.hidden, model.ffn, model.active_ffn]
    sides += [model.shared_expert_ffn, model.expert_latent, model.heads * model.head_dim]
    sides.append(2 * model.kv_heads * model.head_dim)
    if latent := model.latent_attention:
        sides += [latent.q_rank, latent.kv_rank, latent.rope_dim, model.heads * latent.value_dim]
    if mamba := model.mamba:
        sides += [mamba.heads * mamba.head_dim, 2 * mamba.groups * mamba.state_dim + mamba.heads]
    if delta := model.gated_delta:
        sides += [delta.value_heads * delta.value_dim]
        sides += [2 * (delta.key_heads * delta.key_dim + delta.value_heads)]
    return not any(side % MXFP8_BLOCK for side in sides if side)


def with_good_practice(recipe: Recipe) -> Recipe:
    """Return a new plan's recipe with the better defaults for the kernels that it leaves open."""
    gpu, choices = recipe.cluster.gpu, dict[str, Any]()
    if not recipe.launch.runs_megatron or gpu.generation in ("cpu", "other"):
        return recipe
    # Blackwell without NVLink is compute capability 12, which cannot train in MXFP8.
    has_mxfp8 = gpu.is_blackwell and gpu.link == "nvlink"
    if recipe.training.precision == "fp8" and has_mxfp8 and _has_mxfp8_shapes(recipe):
        choices["fp8_recipe"] = "mxfp8"
    # An expert's tokens differ in number every time, which fragments segments of a fixed size.
    is_excluded = any(x in word for word in recipe.launch.extra_args for x in _NEED_FIXED_SEGMENTS)
    if recipe.model.experts and allocator_settings(recipe) is None and not is_excluded:
        choices["expandable_segments"] = True
    left_open = {name: x for name, x in choices.items() if getattr(recipe.kernels, name) is None}
    return replace(recipe, kernels=replace(recipe.kernels, **left_open)) if left_open else recipe


def gathers_mxfp8(recipe: Recipe) -> bool:
    """Return whether the distributed optimizer may keep weights only in MXFP8.

    They are then gathered through the buffer of the gradients. Before 0.19, the gather ahead of a
    save takes whatever that holds, and spoils the saved weights or the next step's gradients.
    """
    return recipe.launch.has_megatron("0.19")


def precision_refusals(recipe: Recipe) -> list[str]:
    """Return the choices of number formats that the GPU or the optimizer cannot run."""
    gpu, fp8_recipe = recipe.cluster.gpu, kernels_of(recipe).fp8_recipe
    way_out = f"not {gpu.name}. Use fp8_recipe=tensorwise"
    refusals = {
        f"fp8_recipe=mxfp8 needs Blackwell, {way_out}": fp8_recipe == "mxfp8"
        and not gpu.is_blackwell,
        f"fp8_recipe=blockwise needs Hopper or Blackwell, {way_out}": fp8_recipe == "blockwise"
        and not (gpu.generation == "hopper" or gpu.is_blackwell),
        "optimizer_state_precision=bf16 needs Transformer Engine's Adam, and so GPUs": gpu.is_cpu
        and recipe.training.optimizer_state_precision == "bf16",
    }
    return [reason for reason, applies in refusals.items() if applies] + muon_refusals(recipe)


def kernel_warnings(recipe: Recipe) -> list[str]:
    """Warn of each non-default kernel choice, which may be left over from before an edit."""
    usual, warnings = _usual(recipe), []
    for name, choice in _own_choices(recipe, usual).items():
        if name in _SET_BY_NEW_PLANS:
            continue
        setting, other = f"kernels.{name}={shown(choice)}", shown(usual[name])
        if _can_run(recipe, name, choice, usual[name]):
            warnings.append(f"The recipe has {setting}. Without that line, it would be {other}.")
        elif usual[name] is not None:
            warnings.append(
                f"The recipe has {setting}, which this job cannot run: {other} is used."
            )
    return warnings
