"""What a job's file leaves open, such as its GPUs or the lengths of its samples."""

from dataclasses import replace

from configurator.cost.calibration import Calibration
from configurator.errors import InputError
from configurator.planning.check import judge_script
from configurator.planning.fit import TOO_LARGE, fit_of
from configurator.recipes.hardware import cluster_with
from configurator.review.forms.form import Form
from configurator.review.imported import Imported, import_job
from configurator.review.layout import gpus_of_one_replica
from configurator.review.memory_flags import ACTIVATIONS, STATE, MemoryEffect

MOST_GPUS_TRIED = 2**14
# Some batch of a whole run is taken to have samples of a quarter of the allowed length.
LENGTH_DIVISOR = 4


def _other_counts(job: Imported) -> list[int]:
    """Return the fewest GPUs, which suit any batch, and the most, on which each holds the least."""
    layout, per_node = job.recipe.layout, job.recipe.cluster.gpus_per_node
    fewest = gpus_of_one_replica(layout)
    most = layout.tp * layout.pp * layout.cp * (job.recipe.training.gbs // layout.mbs)
    multiples = range(fewest, min(most, MOST_GPUS_TRIED) + 1, fewest)
    counts = [n for n in multiples if most % n == 0 and (n <= per_node or n % per_node == 0)]
    return list(dict.fromkeys([*counts[:1], *counts[-1:]]))


def _fails_by_its_gpus(job: Imported, calibration: Calibration) -> bool:
    """Return whether the job's failure may be due to the number of GPUs alone."""
    fails_anyway = any(not problem.is_of_layout for problem in job.flag_problems)
    if fails_anyway or not judge_script(job, calibration).problems:
        return False
    if job.recipe.layout.zero and not job.layout_problems:  # more GPUs would share the state
        return True
    for gpus in _other_counts(job):
        cluster = cluster_with({"gpus": gpus}, job.recipe.cluster)
        problems, candidate = judge_script(
            import_job(replace(job.script, cluster=cluster)), calibration
        )
        if not problems or (job.layout_problems and candidate):
            return True
    return False


def _with_shorter_samples(job: Imported, key: str, calibration: Calibration) -> Imported:
    """Doubt a lack of memory, unless it remains where no sample comes near the limit."""
    seq, notes = job.recipe.training.seq, [f"The figures are for samples as long as {key} allows."]
    effects = (*job.memory_effects, MemoryEffect(f"samples shorter than {key}", ACTIVATIONS))
    problems, candidate = judge_script(job, calibration)
    if not candidate or problems == job.problems:
        return replace(job, notes=(*job.notes, *notes))
    training = {**job.script.keys.get("training", {}), "seq": max(seq // LENGTH_DIVISOR, 1)}
    shorter = import_job(replace(job.script, keys={**job.script.keys, "training": training}))
    candidate = judge_script(shorter, calibration).candidate
    if candidate and fit_of(candidate, job.memory_effects).verdict == TOO_LARGE:
        notes.append(f"It does not fit with samples of {training['seq']} tokens either.")
        effects = job.memory_effects
    return replace(job, notes=(*job.notes, *notes), memory_effects=effects)


def with_doubts(job: Imported, calibration: Calibration) -> Imported:
    """Return the job with what its file leaves open. Ask for GPUs that a failure rests on."""
    form = job.script.launched
    if form.gpus_are_assumed and _fails_by_its_gpus(job, calibration):
        raise InputError(
            "names no number of GPUs, and the verdict depends on it: "
            f"{job.recipe.cluster.gpus} would not do. Give gpus=."
        )
    if form.gpus_are_assumed and job.recipe.layout.zero and job.flag_problems:
        more_gpus = MemoryEffect("more GPUs than were assumed", STATE)
        job = replace(job, memory_effects=(*job.memory_effects, more_gpus))
    if not isinstance(form, Form):
        return job
    job = replace(job, held={**dict.fromkeys(form.lacking_axes, form.kind), **job.held})
    if form.length_limit and "seq" not in job.script.keys.get("training", {}):
        job = _with_shorter_samples(job, form.length_limit, calibration)
    if form.has_started:  # it may be of a release, or on a path, that lacks Megatron-LM's rule
        doubts = [problem for problem in job.flag_problems if not problem.is_of_layout]
        notes = [
            f"Unless it ran as it is, mind this rule of Megatron-LM: {x.text}." for x in doubts
        ]
        problems = tuple(problem for problem in job.flag_problems if problem.is_of_layout)
        job = replace(job, flag_problems=problems, notes=(*job.notes, *notes))
    return job
