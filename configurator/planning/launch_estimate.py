"""A job as it will start, with the user's flags and weights. Their readers are imported lazily."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from configurator.cost.calibration import Calibration
from configurator.cost.estimate import Estimate, estimate
from configurator.cost.job import Job, job_of
from configurator.engines import rules_for
from configurator.errors import InputError
from configurator.layouts.rules import broken_rules
from configurator.recipes.schema import Cluster, Recipe

if TYPE_CHECKING:
    from configurator.review.extra_args import ReadBack, Terms
    from configurator.review.imported import Imported
    from configurator.review.memory_flags import MemoryEffect


def _has_megatron_args(recipe: Recipe) -> bool:
    """Whether it has `extra_args` for Megatron. We do not know the flags of other engines."""
    return bool(recipe.launch.extra_args) and recipe.launch.engine in ("megatron-lm", "bridge")


def _read_back(recipe: Recipe) -> "ReadBack | None":
    if not _has_megatron_args(recipe):
        return None
    from configurator.review.extra_args import read_back

    return read_back(recipe)


def search_terms(recipe: Recipe) -> "Terms | None":
    """Return the pins and rules that `extra_args` bring, if there are any to judge."""
    if not _has_megatron_args(recipe):
        return None
    from configurator.review import extra_args

    return extra_args.search_terms(recipe)


def launched_recipe(recipe: Recipe) -> Recipe:
    """Return the recipe with the features and number formats that `extra_args` choose."""
    if not _has_megatron_args(recipe):
        return recipe
    from configurator.review.extra_args import with_extra_features

    return with_extra_features(recipe)


def launched_job(recipe: Recipe) -> Job:
    """Return the job to cost, with the kernels that `extra_args` choose."""
    if not _has_megatron_args(recipe):
        return job_of(recipe)
    from configurator.review.extra_args import balances_routing, software_with

    launched = launched_recipe(recipe)
    job = job_of(launched, software_with(launched))
    return replace(job, balanced_routing=balances_routing(recipe))


def costed_job(script: "Imported") -> Job:
    """Return the job to cost, with the script's kernels and overlaps in place of our plans'."""
    job = job_of(script.recipe, script.software)
    job = replace(job, balanced_routing=script.balances_routing)
    return replace(job, grad_bytes=2) if script.halves_gradients else job


def script_estimate(script: "Imported", calibration: Calibration) -> Estimate:
    return estimate([script.recipe], calibration, costed_job(script))[0]


def room_text(cluster: Cluster) -> str:
    """Describe the memory that a rank has, in words that follow the GiB that it needs."""
    if cluster.gpu.is_cpu:
        return (
            f"for each rank, which gets {cluster.rank_memory_gib:.1f} of the machine's "
            f"{cluster.gpu.memory_gib:.1f}"
        )
    return f"on a GPU of {cluster.gpu.memory_gib:.1f}"


def memory_problems(peak_gib: float, cluster: Cluster, *, is_narrow: bool = False) -> list[str]:
    if peak_gib <= cluster.rank_memory_gib:
        return []
    subject = "it probably" if is_narrow else "it"
    return [
        f"{subject} does not fit in memory: it needs {peak_gib:.1f} GiB {room_text(cluster)}, "
        f"{peak_gib - cluster.rank_memory_gib:.1f} GiB too much"
    ]


def extra_args_problems(recipe: Recipe, calibration: Calibration | None = None) -> list[str]:
    """Return what `check` finds in the recipe's command. With a calibration, it must also fit."""
    read = _read_back(recipe)
    if read is None:
        return []
    problems = read.problems
    if read.job and calibration and not problems:
        peak_gib = script_estimate(read.job.as_launched, calibration).peak_memory_gib
        problems = memory_problems(peak_gib, recipe.cluster)
    return [f"with extra_args, {problem}" for problem in problems]


def extra_args_effects(recipe: Recipe) -> list["MemoryEffect"]:
    """Return what Megatron's flags in `extra_args` do to memory, beyond the estimate."""
    read = _read_back(recipe)
    return [x for x in read.job.memory_effects if x.is_known] if read and read.job else []


def start_warnings(recipe: Recipe) -> list[str]:
    """Warn of what may keep the job from starting, and cannot be decided here.

    That is a flag that Megatron does not know, a variable that a flag needs, or absent weights.
    """
    read = _read_back(recipe)
    warnings = []
    if read and read.job:
        from configurator.review.extra_args import feature_warnings

        warnings = [*read.job.warnings, *feature_warnings(recipe, read.job)]
    if recipe.training.init:
        from configurator.planning.initial_weights import init_warnings

        warnings += init_warnings(recipe)
    return warnings


def _refusals(check: Callable[[Recipe], object], recipe: Recipe) -> list[str]:
    try:
        check(recipe)
    except InputError as error:
        return [str(error).removesuffix(".")]
    return []


def init_refusals(recipe: Recipe) -> list[str]:
    """Return what the job would refuse about `init`, as far as this machine can tell."""
    if not recipe.training.init:
        return []
    from configurator.planning.initial_weights import require_loadable

    return _refusals(require_loadable, recipe)


def data_refusals(recipe: Recipe) -> list[str]:
    """Return what the job would refuse about its data. A user's script may read anything."""
    if not recipe.training.data or recipe.launch.entrypoint:
        return []
    from configurator.chats.checks import check_chat_data

    return _refusals(check_chat_data, recipe)


def reasons_against(recipe: Recipe) -> list[str]:
    """Return why the recipe's layout or its `extra_args` would keep it from starting."""
    return broken_rules(recipe, rules_for(recipe)) or extra_args_problems(recipe)
