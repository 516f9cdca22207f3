"""The kernels and overlaps of a job under Megatron. Rules, costs and engines all read them here."""

import functools
from dataclasses import replace
from typing import Any

from configurator.errors import shown
from configurator.recipes.schema import Kernels, Model, Recipe

MAX_FUSED_HEAD_DIM = 256
_MAX_CUDNN_HEAD_DIM = 128  # on every GPU that has the kernel
# Transformer Engine's reduce-scatter cuts a row into 4 parts, and moves each in lines of 8 values.
TP_OVERLAP_HIDDEN_MULTIPLE = 4 * 8
# What a job on GPUs can run in place of its usual choice. Any switch can also be turned off.
_ALTERNATIVES = {"fused": ("flash", "unfused"), "flash": ("unfused",), "ring": ("all_to_all",)}


def gpu_attention(recipe: Recipe) -> str:
    """Return the fastest attention kernel that is sure to run the job on its GPU."""
    model, training = recipe.model, recipe.training
    # Fused kernels need 16-bit inputs and Ampere, and are not sure to train a position bias.
    if (
        training.precision == "fp32"
        or recipe.cluster.gpu.generation == "volta"
        or model.position == "relative"
        or model.head_dim % 8
        or model.head_dim > MAX_FUSED_HEAD_DIM
    ):
        return "unfused"
    needs_flash = model.head_dim > _MAX_CUDNN_HEAD_DIM or model.window_at(training.seq)
    return "flash" if needs_flash else "fused"


def _fuses_activation(recipe: Recipe) -> bool:
    model, engine = recipe.model, recipe.launch.engine
    if engine == "megatron-core" and recipe.cluster.gpu.is_cpu:
        return False
    if model.gated and model.activation == "silu":
        return True
    if engine == "megatron-lm":  # it runs GELU for any plain activation that it has no flag for
        is_gelu = not model.gated and model.activation != "relu2"
    else:
        is_gelu = model.activation.startswith("gelu")
    has_kernel = model.ffn_bias or (model.gated and engine == "bridge")
    return is_gelu and has_kernel and not model.experts


def _has_rope_kernel(model: Model) -> bool:
    """Latent attention has a kernel of its own, which is for YaRN alone."""
    is_yarn = model.rope_scaling is not None and model.rope_scaling.kind == "yarn"
    return is_yarn or not model.latent_attention


def _overlaps_tp(recipe: Recipe) -> bool:
    # The user buffers are bf16, hold one dense layer's shapes and rely on NVLink multicast.
    model, gpu = recipe.model, recipe.cluster.gpu
    return (
        (gpu.generation == "hopper" or gpu.is_blackwell)
        and gpu.link == "nvlink"
        and recipe.training.precision in ("bf16", "fp8")
        and model.architecture == "decoder"
        and model.hidden % TP_OVERLAP_HIDDEN_MULTIPLE == 0
        and not model.experts
    )


def _usual(recipe: Recipe) -> dict[str, Any]:
    """Return the choices of a recipe that makes none, with None for those that do not apply.

    Stored recipes rely on these. A better default for new plans is to be set in their `kernels`.
    """
    if not recipe.launch.runs_megatron:
        return vars(Kernels())
    model, gpu = recipe.model, recipe.cluster.gpu
    on_gpu = not gpu.is_cpu
    # On a CPU our trainer has torch's fused kernel, and Megatron-LM has none.
    cpu_attention = "fused" if recipe.launch.engine == "megatron-core" else "unfused"
    has_window = model.window_at(recipe.training.seq) is not None  # the ring has no windows
    expert_kernels = gpu.generation not in ("volta", "cpu") if model.experts else None
    return {
        "attention": gpu_attention(recipe) if on_gpu else cpu_attention,
        "context_exchange": ("all_to_all" if has_window else "ring") if on_gpu else None,
        "fused_activation": _fuses_activation(recipe),
        # Megatron's grouped experts refuse to have biases fused with dropout.
        "fused_bias_dropout": (on_gpu or recipe.launch.engine != "megatron-core")
        and not (model.experts and model.ffn_bias),
        "fused_rope": on_gpu and _has_rope_kernel(model) if model.position == "rope" else None,
        # Megatron withdrew Transformer Engine's kernel as unstable, and its own takes more memory.
        "loss": "plain",
        "dispatcher": "alltoall" if model.experts else None,
        "grouped_gemm": expert_kernels,
        "fused_permute": expert_kernels,
        "fp8_recipe": "tensorwise" if recipe.training.precision == "fp8" else None,
        "tp_overlap": _overlaps_tp(recipe),
        # On a CPU it gains nothing, but a rehearsal then has the buckets of the real job.
        "dp_overlap": True,
    }


def _own_choices(recipe: Recipe, usual: dict[str, Any]) -> dict[str, Any]:
    stored = vars(recipe.kernels)
    return {name: x for name, x in stored.items() if x is not None and x != usual[name]}


def _can_run(recipe: Recipe, choice: Any, usual: Any) -> bool:
    if usual is True:
        return True
    return choice in _ALTERNATIVES.get(usual, ()) and not recipe.cluster.gpu.is_cpu


def kernels_of(recipe: Recipe) -> Kernels:
    """Return the recipe's own choices where the job can run them, and else the usual ones."""
    usual = _usual(recipe)
    own = _own_choices(recipe, usual)
    chosen = usual | {name: x for name, x in own.items() if _can_run(recipe, x, usual[name])}
    return _checked(tuple(chosen.items()))


@functools.cache
def _checked(choices: tuple[tuple[str, Any], ...]) -> Kernels:
    return Kernels(**dict(choices))


def with_only_own_kernels(recipe: Recipe) -> Recipe:
    """Forget the choices that are the usual ones, so that they follow another GPU or engine."""
    return replace(recipe, kernels=Kernels(**_own_choices(recipe, _usual(recipe))))


def kernel_warnings(recipe: Recipe) -> list[str]:
    """Name each unusual choice, since an edit elsewhere in a recipe can leave one behind."""
    usual, warnings = _usual(recipe), []
    for name, choice in _own_choices(recipe, usual).items():
        setting, other = f"kernels.{name}={shown(choice)}", shown(usual[name])
        if _can_run(recipe, choice, usual[name]):
            warnings.append(f"The recipe has {setting}. Without that line, it would be {other}.")
        elif usual[name] is not None:
            warnings.append(
                f"The recipe has {setting}, which this job cannot run: {other} is used."
            )
    return warnings
