"""The engine that runs Megatron-LM's own entry scripts."""

import itertools
from collections.abc import Iterator

from configurator.engines import megatron_data as data
from configurator.engines.command import (
    JOB_FOLDER,
    MEGATRON_METRICS,
    SCRIPT_NAME,
    Command,
    Engine,
    Folder,
    Message,
    ReleaseCase,
    Support,
    Under,
    Word,
)
from configurator.engines.environment import ENVIRONMENT_RULES, environment
from configurator.engines.initial_weights import (
    WEIGHTS,
    init_fixes,
    starts_from_weights,
    with_initial_weights,
)
from configurator.engines.megatron_models import (
    model_notes,
    model_refusals,
    muon_fixes,
    on_release,
    runs_faithfully,
    withdrawn_features,
)
from configurator.engines.megatron_saving import HOST_RULES
from configurator.engines.megatron_schedule import (
    schedule_fixes,
    schedule_flags,
    schedule_obstacles,
    schedule_warnings,
)
from configurator.engines.shipped_fixes import FIXES_FOLDER, fixes_files
from configurator.layouts.rules import RULES, Rule
from configurator.megatron.flags import estimate_follows, spelled
from configurator.megatron.known_flags import gone_flags
from configurator.megatron.releases import (
    OLDEST,
    at_least,
    hybrid_spec,
    releases_from,
    script_of,
    series,
)
from configurator.megatron.setting import Config, FlagValues
from configurator.megatron.settings import PLANNED, RUN, megatron_config
from configurator.megatron.support import (
    as_flags_express,
    exact_release_hints,
    first_version,
    model_obstacles,
    model_substitutions,
)
from configurator.recipes.schema import Recipe

CHECKOUT = "MEGATRON_PATH"
# Megatron refuses a flag beside its older name, which `extra_args` may have.
_OLDER_NAMES = {
    "--cuda-graph-modules": ("--cuda-graph-scope",),
    "--cuda-graph-impl": ("--external-cuda-graph", "--enable-cuda-graph"),
}

_CPU_RULES = (
    Rule(
        "cpu_context",
        ("cp",),
        lambda r, x: (x.cp == 1) | (not r.cluster.gpu.is_cpu),
        "cp={cp} on a CPU needs engine=megatron-core: Megatron-LM's own attention cannot split",
    ),
    Rule(
        "cpu_fsdp",
        ("zero",),
        lambda r, x: (x.zero < 2) | (not r.cluster.gpu.is_cpu),
        "zero={zero} needs GPUs: Megatron's FSDP does not run on a CPU",
    ),
)


def flag_words(all_flags: FlagValues) -> list[Word]:
    words: list[Word] = []
    for flag, value in all_flags.items():
        if value is not None and value is not False:
            values = [] if value is True else value if isinstance(value, list) else [value]
            words += [flag, *(item if isinstance(item, Under) else str(item) for item in values)]
    return words


def _device_flags(recipe: Recipe) -> FlagValues:
    if not recipe.cluster.gpu.is_cpu:
        return {"--transformer-impl": "transformer_engine"}
    return {
        "--distributed-backend": "gloo",
        "--transformer-impl": "local",
        # pretrain_bert.py ignores the flag above.
        "--spec": "local" if recipe.model.architecture == "encoder" else None,
        "--use-cpu-initialization": True,
        "--no-masked-softmax-fusion": True,
        "--no-persist-layer-norm": True,
        "--no-rope-fusion": True,
        "--no-one-logger": True,
    }


def _planned_flags(recipe: Recipe, config: Config, release: str) -> FlagValues:
    spec = {"--spec": hybrid_spec(release)} if recipe.model.hybrid_pattern else {}
    flags = {**spelled(PLANNED, config, release), **_device_flags(recipe), **spec}
    extra = {word.split("=")[0] for word in recipe.launch.extra_args}
    return {flag: x for flag, x in flags.items() if extra.isdisjoint(_OLDER_NAMES.get(flag, ()))}


def _run_flags(recipe: Recipe, config: Config, release: str) -> FlagValues:
    # Megatron-LM reads the weights of this one only while --load has no checkpoint.
    start = {"--pretrained-checkpoint": WEIGHTS} if starts_from_weights(recipe) else {}
    paths = {**data.data_flags(recipe, release), **start}
    return {**spelled(RUN, config, release), **paths, **schedule_flags(recipe)}


def _lacking_flags(recipe: Recipe, release: str) -> list[str]:
    """Return the flags of `extra_args` that other releases have, and this one does not."""
    words = recipe.launch.extra_args
    return gone_flags(words, release) if words and not recipe.launch.entrypoint else []


def _suits_release(recipe: Recipe) -> bool:
    is_lacking = schedule_obstacles(recipe) or _lacking_flags(recipe, recipe.launch.megatron)
    return not is_lacking and runs_faithfully(recipe)


def _install_command(recipe: Recipe) -> tuple[Word, ...]:
    """Return the command that brings Megatron to the recipe's release."""
    release, checkout = recipe.launch.megatron, Under(CHECKOUT, "")
    if recipe.launch.entrypoint:
        needs = "  # on Python 3.12 or later" if release != OLDEST else ""
        return (f"pip install megatron-core=={release}{needs}",)
    return "git -C", checkout, "fetch --tags && git -C", checkout, f"checkout core_v{release}"


def _later_release_obstacles(recipe: Recipe, release: str) -> list[str]:
    """Return why a later release cannot run what the recipe's own can."""
    own = recipe.launch.megatron
    if release == own:
        return []
    reasons = [*data.release_obstacles(recipe, release), *withdrawn_features(recipe, release)]
    if gone := [x for x in _lacking_flags(recipe, release) if x not in _lacking_flags(recipe, own)]:
        reasons.append(f"it no longer takes {', '.join(gone)}, which extra_args has")
    return reasons


def _too_old(recipe: Recipe) -> Message:
    launch = recipe.launch
    lines = (
        (f"It is written for {first_version(recipe)} and later. Run:",),
        _install_command(recipe),
    )
    if launch.megatron == OLDEST or not _suits_release(on_release(recipe, OLDEST)):
        return lines
    again = f"Or write it again, for {series(OLDEST)} and later"
    if launch.launcher not in ("torchrun", "slurm"):  # the job's folder is then a copy
        return *lines, (f"{again}, with megatron=auto.",)
    # The script, since only its header has the keys by which an export differs from the recipe.
    files = Under(JOB_FOLDER, SCRIPT_NAME, "recipe="), Under(JOB_FOLDER, "", "out=")
    return *lines, (f"{again}:",), ("configure export megatron=auto", *files)


def _release_cases(recipe: Recipe) -> tuple[tuple[ReleaseCase, ...], list[Word]]:
    """Return the arguments that differ by release, from the recipe's on, and the shared ones."""
    config, releases = _config(recipe), releases_from(recipe.launch.megatron)
    flags = {
        x: {**_planned_flags(recipe, config, x), **_run_flags(recipe, config, x)} for x in releases
    }
    shared = {
        flag: value
        for flag, value in flags[releases[0]].items()
        if all(others.get(flag) == value for others in flags.values())
    }

    def case(release: str) -> ReleaseCase:
        if reasons := _later_release_obstacles(recipe, release):
            why = f"That is because {'; '.join(reasons)}. Change the recipe, or run:"
            return ReleaseCase((), "", (), ((why,), _install_command(recipe)))
        script = Under(CHECKOUT, script_of(recipe.model, release))
        own = flag_words({flag: x for flag, x in flags[release].items() if flag not in shared})
        return ReleaseCase((), recipe.launch.entrypoint or script, tuple(own))

    groups = itertools.groupby(releases, case)
    cases = tuple(same._replace(series=tuple(map(series, group))) for same, group in groups)
    return cases, flag_words(shared)


def _config(recipe: Recipe) -> Config:
    return megatron_config(as_flags_express(recipe))


def command(recipe: Recipe) -> Command:
    launch, with_corpus = recipe.launch, data.needs_corpus(recipe)
    cases, shared = _release_cases(recipe)
    fixes = fixes_files(*init_fixes(recipe), *muon_fixes(recipe), *schedule_fixes(recipe))
    if_missing = (
        f"Megatron-LM was not found. Set {CHECKOUT} to a checkout: git clone --branch "
        f"core_v{launch.megatron} https://github.com/NVIDIA/Megatron-LM"
    )
    checkout = Folder(launch.megatron_path or "Megatron-LM", if_missing)
    job = Command(
        entry_point=cases[0].entry_point,
        arguments=[*cases[0].arguments, *shared, *launch.extra_args],
        env=environment(recipe),
        processes_per_node=recipe.cluster.ranks_per_node,
        folders={} if launch.entrypoint else {CHECKOUT: checkout},
        files=fixes | (data.corpus_files() if with_corpus else {}),
        python_path=(FIXES_FOLDER,),
        preparations=[data.corpus_command(recipe)] if with_corpus else [],
        module="configurator.train.megatron_lm_on_cpu" if recipe.cluster.gpu.is_cpu else None,
        log_metrics=MEGATRON_METRICS,
        release_cases=cases,
        first_version=first_version(recipe),
        if_too_old=_too_old(recipe),
    )
    return with_initial_weights(job, recipe)


def _extra_args_warnings(recipe: Recipe) -> Iterator[str]:
    """Warn of what `extra_args` override. They come last on the command line, so they win."""
    extra = dict.fromkeys(word.split("=")[0] for word in recipe.launch.extra_args)
    if not extra:
        return
    config, release = _config(recipe), recipe.launch.megatron
    planned = _planned_flags(recipe, config, release)
    training = _run_flags(recipe, config, release)
    if ignored := [flag for flag in extra if flag in planned and not estimate_follows(flag)]:
        yield f"extra_args sets {', '.join(ignored)}, which the estimate ignores."
    if winning := [flag for flag in extra if flag in training and not flag.startswith("--log-")]:
        yield f"extra_args sets {', '.join(winning)}, in place of what keys and the recipe say."
    if "--finetune" in extra or ("--load" in extra and "--save" not in extra):
        yield (
            "With --load or --finetune in extra_args, every start begins alike, also after a "
            "requeue. Delete them once the job has saved, or use --pretrained-checkpoint."
        )


def support(recipe: Recipe) -> Support:
    warnings = [*data.data_warnings(recipe), *_extra_args_warnings(recipe)]
    warnings += [*exact_release_hints(recipe), *schedule_warnings(recipe)]
    of_release = data.release_obstacles(recipe, recipe.launch.megatron)
    obstacles = (*model_obstacles(recipe), *data.data_obstacles(recipe), *of_release)
    if obstacles:
        return Support((), obstacles, ())
    return Support(tuple(model_substitutions(recipe)), (), tuple(warnings))


def refusals(recipe: Recipe) -> list[str]:
    reasons = [*model_refusals(recipe), *schedule_obstacles(recipe)]
    if recipe.training.mode == "lora":
        reasons.append("mode=lora needs engine=bridge: Megatron-LM has no adapters")
    return reasons


def plan_notes(recipe: Recipe) -> list[str]:
    if recipe.layout.vpp == 1 or at_least(recipe.launch.megatron, "0.18"):
        return model_notes(recipe)
    return [
        *model_notes(recipe),
        "With vpp > 1, Megatron-LM 0.16 and 0.17 can compute NaN gradients. launch.sh loads a fix; "
        f"to start these flags another way, put the job's {FIXES_FOLDER}/ on PYTHONPATH.",
    ]


ENGINE = Engine(
    rules=(*_CPU_RULES, *RULES, *ENVIRONMENT_RULES, *HOST_RULES),
    support=support,
    command=command,
    refusals=refusals,
    plan_notes=plan_notes,
    suits_release=_suits_release,
    later_release_obstacles=_later_release_obstacles,
)
