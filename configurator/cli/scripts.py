"""A launch script, a list of flags or a log in place of a recipe, with keys laid over it."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from configurator.cli.arguments import Setting
from configurator.cli.groups import choose_model
from configurator.cli.job_folder import compare_with_recipe
from configurator.cli.launch_header import as_exported
from configurator.errors import InputError, listed, named_in, shown
from configurator.files.reading import read_text, user_path
from configurator.layouts.space import Pins
from configurator.megatron.releases import AUTO, RELEASE_VARIABLE
from configurator.planning.request import Request
from configurator.recipes.family import Family, Preset
from configurator.recipes.hardware import DEFAULT_GPU, cluster_with
from configurator.recipes.schema import Cluster, Model, Recipe, Training, release_named
from configurator.review import generated_scripts
from configurator.review.extra_args import with_stored_recipe
from configurator.review.flags import how_to_give
from configurator.review.fork import NO_FORK, read_fork
from configurator.review.forms.files import saved_config_in
from configurator.review.forms.form import Form, errors_in_own_keys, in_own_keys, spelling_of
from configurator.review.imported import Imported, Script, import_job, unknown_values
from configurator.review.layout import gpus_of_one_replica
from configurator.review.passthrough import is_secret
from configurator.review.source import read_launched
from configurator.shell.launch_line import Launched, Unresolved
from configurator.sizing.overrides import check_fields

_NO_COUNT = "It names no number of GPUs, so the fewest whole nodes are assumed; gpus= sets it."
_NOT_CARRIED = (
    "The recipe pretrains with Megatron-LM. The file's data, tokenizer, warmup and checkpoints are "
    "not carried over."
)


class _ScriptCluster(NamedTuple):
    cluster: Cluster
    unknown: tuple[str, ...] = ()  # what the count depends on, and how to give it
    count_is_assumed: bool = False


def _is_secret(name: str, text: str) -> bool:
    return bool(text) and not text.isdecimal() and is_secret(name, text)  # TRAIN_TOKEN=300 is none


def _variables(settings: Sequence[Setting]) -> dict[str, str]:
    given = {x.variable: x.text for x in settings if x.variable}
    if secret := next((name for name, text in given.items() if _is_secret(name, text)), None):
        raise InputError(
            f"{shown(secret)} looks like a secret, and the command is recorded in the recipe. "
            f"Leave it out, or give it empty: {shown(secret)}="
        )
    return given


def _size(launched: Launched, per_node_is_given: bool) -> tuple[dict[str, int], Unresolved | None]:
    """Return what the script says of the cluster, and what keeps it from saying how many GPUs."""
    nodes, per_node = launched.nodes, launched.gpus_per_node
    size = {"gpus": launched.gpus} if launched.gpus else {}
    if isinstance(per_node, int) and isinstance(nodes, int | None):
        size.setdefault("gpus", (nodes or 1) * per_node)
    # A job on one node may use only some of its GPUs.
    if isinstance(per_node, int) and size.get("gpus") != per_node and not per_node_is_given:
        size["gpus_per_node"] = per_node
    unresolved = [x for x in (nodes, per_node) if isinstance(x, Unresolved)]
    if not unresolved or "gpus" in size:
        return size, None
    names = dict.fromkeys(name for word in unresolved for name in word.names)
    return size, Unresolved(" x ".join(word.text for word in unresolved), tuple(names))


def _cluster(
    launched: Launched, stored: Recipe | None, given: Mapping[str, Any], paths: Set[str]
) -> _ScriptCluster:
    """Combine what the keys, the script and the recipe beside it say of the cluster."""
    base = stored.cluster if stored else None
    node_is_given = bool(paths & {"cluster", "cluster.gpus_per_node"})
    size, unresolved = _size(launched, node_is_given)
    changes = {**given, **size}
    if "cluster.gpus" in paths:
        changes["gpus"] = given["gpus"]
    per_node = cluster_with(changes, base).gpus_per_node
    if isinstance(launched.gpus_per_node, int) and not node_is_given:
        per_node = changes["gpus_per_node"] = max(per_node, launched.gpus_per_node)
    if base or "gpus" in changes:
        return _ScriptCluster(cluster_with(changes, base))
    if unresolved:
        unknown = f"the number of GPUs, {how_to_give(unresolved, 'cluster.gpus')}"
        return _ScriptCluster(cluster_with(changes), unknown=(unknown,))
    if isinstance(launched.nodes, int):
        changes |= {"gpus": launched.nodes * per_node, "gpus_per_node": per_node}
    return _ScriptCluster(cluster_with(changes), count_is_assumed="gpus" not in changes)


def _layout_keys(pins: Pins) -> dict[str, Any]:
    return {axis: values[0] for axis, values in pins.items() if len(values) == 1}


def _release(typed: str | None, stored: Recipe | None) -> str | None:
    if typed in (None, AUTO):
        return stored.launch.megatron if stored else None
    return release_named(typed)


def _preset(name: str | None) -> Preset | None:
    """Return the model that model= names beside a script."""
    base = choose_model(name).base if name else None
    if isinstance(base, Family):
        raise InputError(
            f"model={shown(name)} is a family. Name a preset, such as {base.template}."
        )
    return base


def _before_pins(script: Script) -> Imported:
    """Import a script without the pins, unless they have to stand in for unknown flags.

    Pins only narrow a search: they move neither the padded vocabulary nor a default batch.
    """
    try:
        return import_job(replace(script, keys={**script.keys, "layout": {}}))
    except InputError:
        return import_job(script)


def read_script(
    path: Path,
    settings: Sequence[Setting],
    sections: Mapping[str, Any],
    paths: Set[str] = frozenset(),
    *,
    searches: bool = False,
) -> Imported:
    """Read a script, with the cluster, model, training and pins of `sections` laid over it.

    `paths` are the keys that were set themselves, and not by a GPU's or a cluster's file.
    """
    path, variables = saved_config_in(path), _variables(settings)
    is_ours = generated_scripts.is_ours(path)
    stored = generated_scripts.recipe_beside(path) if is_ours else None
    stored = stored and as_exported(path, stored)[0]
    release = _release(sections.get("launch", {}).get("megatron"), stored)
    if is_ours:
        version = variables.get(RELEASE_VARIABLE) or release or generated_scripts.own_release(path)
        release = version and release_named(version)
    launched = read_launched(path, variables, release, _preset(sections.get("chosen_model")))
    launched = generated_scripts.without_own_folder(launched, path) if is_ours else launched
    cluster, unknown, count_is_assumed = _cluster(launched, stored, sections["cluster"], paths)
    notes = [_NO_COUNT] if count_is_assumed else []
    launched = replace(launched, gpus_are_assumed=count_is_assumed)
    if isinstance(launched, Form):
        release = release or launched.release
    if not (stored or paths & {"gpu", "cluster"}):
        notes.append(f"The GPU is taken to be {DEFAULT_GPU}; gpu= or cluster= sets it.")
    check_fields("model", sections["model"], Model)
    check_fields("training", sections["training"], Training)
    if launched.kind != "log":
        text = read_text(path)
        strangers = [name for name in variables if name not in text and not name.isdigit()]
    else:
        strangers = list(variables)
    notes += [f"{shown(path.name)} does not mention {shown(name)}." for name in strangers]
    name = "".join(filter(str.isprintable, path.stem))[:200] or "job"
    script = Script(
        name=stored.model.name if stored else name,
        launched=replace(launched, notes=(*launched.notes, *notes)),
        cluster=cluster,
        keys={
            "model": sections["model"],
            "training": sections["training"],
            "kernels": sections.get("kernels", {}),
            "layout": _layout_keys(sections["pins"]),
        },
        unknown=unknown,
        release=release,
        fork=read_fork(user_path(sections["fork"])) if sections.get("fork") else NO_FORK,
        is_ours=is_ours,
        stored=stored,
    )
    with named_in(shown(path, 200)), errors_in_own_keys(launched):
        job = _before_pins(script) if searches else import_job(script)
        gpus = math.lcm(cluster.gpus, gpus_of_one_replica(job.recipe.layout))
        if count_is_assumed and gpus != cluster.gpus:
            job = import_job(replace(job.script, cluster=cluster_with({"gpus": gpus}, cluster)))
    # Flags say less than a recipe: nothing of the launcher, or of a vocabulary before its padding.
    is_overridden = variables or any(map(sections.get, ("model", "training", "kernels")))
    if stored and not is_overridden and _is_made_from(path, stored):
        return with_stored_recipe(job, stored)
    return job


def _is_made_from(path: Path, recipe: Recipe) -> bool:
    """Whether this release or another wrote the script from the recipe beside it."""
    return (
        generated_scripts.is_made_from(path, recipe)
        or compare_with_recipe(path).older_script == path
    )


def recipe_notes(job: Imported) -> tuple[str, ...]:
    """Return the notes for a recipe made from a script. Refuse one that rests on unknown values."""
    with named_in(shown(job.script.name)):
        if job.unknown_to_recipe:
            raise unknown_values(job.unknown_to_recipe)
    problems = (f"In the script: {problem.text}." for problem in job.flag_problems)
    notes = (note for note in job.notes if note not in job.warnings)  # the recipe gives those
    launched = job.script.launched
    own = in_own_keys(launched, [*notes, *problems])
    if spelling_of(launched):
        own.append(_NOT_CARRIED)
    if launched.unread:
        own.append(f"Left out, since Megatron-LM has no flag for them: {listed(launched.unread)}.")
    return (*own, *job.recipe_notes)


def with_launch_keys(request: Request, job: Imported) -> Request:
    """Add `extra_args=` to the script's carried flags, or drop those for another engine."""
    launch, own = dict(request.launch), job.recipe.launch
    if launch.get("megatron") == AUTO and not job.script.is_ours:
        del launch["megatron"]  # reading the script has found its release
    if launch.get("engine", own.engine) == own.engine:
        if "extra_args" in launch and not job.script.is_ours:
            launch["extra_args"] = [*own.extra_args, *launch["extra_args"]]
        return replace(request, launch=launch)
    unused = {"extra_args": (), "entrypoint": None, "megatron_path": None}
    names = ", ".join(name for name in unused if getattr(own, name))
    notes = [f"engine={launch['engine']} goes without the script's {names}."] if names else []
    return replace(request, launch=unused | launch, notes=(*request.notes, *notes))


def with_features_passed(request: Request, job: Imported) -> Request:
    """Return the request with the flags of the script's features in `extra_args`.

    Tuning histories from before those had fields know the job only in this form.
    """
    if request.engine != job.recipe.launch.engine or job.script.is_ours:
        return request
    older = import_job(replace(job.script, passes_features=True)).recipe
    launch, carried = dict(request.launch), older.launch.extra_args
    if "extra_args" in launch:
        launch["extra_args"] = [*carried, *launch["extra_args"][len(request.carried_args) :]]
    return replace(request, base=older, launch=launch, carried_args=carried)


def for_planning(request: Request, job: Imported, typed: set[str]) -> Request:
    carries = request.engine == job.recipe.launch.engine
    held = {axis: flag for axis, flag in job.held.items() if carries and axis not in typed}
    pins = {axis: (getattr(job.recipe.layout, axis),) for axis in held}
    notes = [
        f"{axis} stays as in the script, since {flag} depends on it; {axis}=auto frees it."
        for axis, flag in held.items()
    ]
    if (
        carries
        and job.recipe.layout.loss == "te"
        and not job.script.is_ours
        and "loss" not in typed
    ):
        pins["loss"] = ("te",)  # the fastest, which a search never takes by itself
    return replace(
        request,
        pins={**pins, **request.pins},
        notes=(*recipe_notes(job), *request.notes, *notes),
        carried_args=job.recipe.launch.extra_args if carries and not job.script.is_ours else (),
    )
