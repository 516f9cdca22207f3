"""`configure -m`: Hydra's sweeper and launcher run the jobs. One that fails stops no other."""

import contextlib
import pickle
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from configurator.cli.arguments import Arguments
from configurator.cli.compose import Loader
from configurator.cli.folders import DEFAULT_PARENT, SUMMARY_NAME, claim_name, folder_name
from configurator.cli.interpolation import Scope
from configurator.cli.job_settings import JobSettings, job_of
from configurator.cli.output import Output
from configurator.cli.overrides import quoted_text
from configurator.cli.streams import complain
from configurator.cli.sweep_keys import Overrides, SweepKeys, SweepSpace, sweep_space
from configurator.cli.sweep_summary import Outcome, summarize
from configurator.cli.verbs.plan import plan_and_write
from configurator.engines.command import RECIPE_NAME
from configurator.errors import ConfiguratorError, InputError, NoPlanError, shown
from configurator.files.reading import escape_interpolations, path_exists, user_path
from configurator.files.writing import check_writable, require_writable_folder

PROGRESS_SECONDS = 0.2
_DEFAULT_FOLDER = DEFAULT_PARENT / "sweep"


@dataclass(frozen=True)
class _Task:
    """What Hydra calls for each job, in this process or in another."""

    keys: SweepKeys
    parent: Path
    folders: Mapping[Overrides, Path]  # of a grid's jobs
    outcomes: Path  # where each job leaves its outcome, since sweepers do not return them

    def __call__(self, config: DictConfig) -> float:
        hydra: Any = HydraConfig.get()
        number, overrides = hydra.job.num, tuple(_unresolved(hydra.overrides)["task"])
        settings, swept = self.keys.job_settings(overrides)
        folder = self.folders.get(overrides, self.parent / f"{number:03}_{_folder_stem(swept)}")
        try:
            job = job_of(config, settings, self.keys.places)
            outcome = Outcome(swept, plan_and_write(job, folder), job.output.objective)
        except ConfiguratorError as error:
            if isinstance(error, NoPlanError) and path_exists(str(folder / RECIPE_NAME)):
                error = NoPlanError(f"{error}\n{folder} is left from an earlier run.")
            outcome = Outcome(swept, error)
        draft = self.outcomes / f"{number}.draft"
        draft.write_bytes(pickle.dumps(outcome))
        draft.rename(draft.with_suffix(".pickle"))
        return outcome.objective_value


def _unresolved(section: DictConfig) -> Any:
    return OmegaConf.to_container(section)


def _folder_stem(swept: Mapping[str, str]) -> str:
    names = (f"{folder_name(key)}-{folder_name(value)}" for key, value in swept.items())
    return "_".join(names)[:150] or "job"


def run(arguments: Arguments) -> int:
    loader = Loader(arguments.places, arguments.settings)
    with loader.hydra():
        space = sweep_space(arguments, loader)
        # Every job is read first, so that a mistyped value is refused before anything is written.
        jobs = {x: _read(space, loader, number, x) for number, x in enumerate(space.jobs)}
    output = _common_output(space, [job.output for job in jobs.values()], jobs[space.jobs[0]])
    parent = output.folder or _own_sweep_folder(space) or _DEFAULT_FOLDER
    check_writable(parent, [SUMMARY_NAME, *output.page_names], overwrite=output.overwrite)
    require_writable_folder(parent)

    folders = _folders(space, jobs, parent) if space.is_grid else {}
    outcomes = _launched(space, loader, parent, folders)
    summarize(outcomes, parent, output, arguments, is_search=not space.is_grid)
    # A search is expected to try jobs that have no plan.
    return (max if space.is_grid else min)(outcome.exit_code for outcome in outcomes)


def _read(space: SweepSpace, loader: Loader, number: int, overrides: Overrides) -> JobSettings:
    config = loader.load_sweep_config(space.config, list(overrides))
    config.hydra.job.id = config.hydra.job.num = number
    HydraConfig.instance().set_config(config)
    return job_of(config, space.keys.job_settings(overrides)[0], space.keys.places)


def _common_output(space: SweepSpace, outputs: list[Output], first: JobSettings) -> Output:
    """Return the output settings for the summary. Its folder is None if the jobs name several."""
    if len({replace(output, price=None, folder=None) for output in outputs}) > 1:
        raise InputError(
            "overwrite, format, explain, report and objective take one value for the whole sweep."
        )
    may_vary = not space.is_grid and "out" in first.values.interpolated
    varies = may_vary or len({output.folder for output in outputs}) > 1
    return replace(outputs[0], folder=None) if varies else outputs[0]


def _own_sweep_folder(space: SweepSpace) -> Path | None:
    sweep = space.config.hydra.sweep
    if _unresolved(sweep)["dir"].startswith("multirun/${now:%Y-%m-%d}/"):  # Hydra's default
        return None
    return user_path(
        Scope(space.config, {}, {}, {}).resolved("hydra.sweep.dir", _unresolved(sweep)["dir"])
    )


def _folders(
    space: SweepSpace, jobs: Mapping[Overrides, JobSettings], parent: Path
) -> dict[Overrides, Path]:
    """Return each job's folder: its `out` if no other job shares that, or else one inside it."""
    outs = Counter(job.output.folder for job in jobs.values())
    folders, taken = {}, set[str]()
    for overrides, job in jobs.items():
        out, stem = job.output.folder, _folder_stem(space.keys.job_settings(overrides)[1])
        is_own = out is not None and outs[out] == 1 and len(outs) > 1
        folders[overrides] = out if out and is_own else (out or parent) / claim_name(stem, taken)
    return folders


def _launched(
    space: SweepSpace, loader: Loader, parent: Path, folders: Mapping[Overrides, Path]
) -> list[Outcome]:
    launcher = space.config.hydra.runtime.choices["hydra/launcher"]
    has_plugin = not space.is_grid or launcher != "basic"
    if has_plugin:  # its jobs may run on other machines, which share this folder
        parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".sweep-", dir=parent if has_plugin else None) as name:
        scratch = Path(name).absolute()
        hydras = _own_sweep_folder(space) or (parent if has_plugin else scratch)
        overrides = [*space.overrides, "hydra.mode=MULTIRUN"]
        overrides.append(f"hydra.sweep.dir={quoted_text(escape_interpolations(str(hydras)))}")
        task = _Task(space.keys, parent, folders, scratch)
        total = len(space.jobs) if space.is_grid else None
        with _collected(scratch, total) as outcomes, loader.hydra() as hydra:
            try:
                with contextlib.redirect_stdout(sys.stderr):  # plugins log there
                    hydra.multirun(loader.config_name, task, overrides)
            except Exception as error:
                if not has_plugin or isinstance(error, ConfiguratorError):
                    raise
                raise ConfiguratorError(
                    f"Hydra's launcher or sweeper failed with {type(error).__name__}: "
                    f"{shown(' '.join(str(error).split()), 400)} Finished jobs are in {parent}."
                ) from None
    if not outcomes:
        raise InputError("The sweeper ran no job. Raise hydra.sweeper.n_trials.")
    return [outcomes[number] for number in sorted(outcomes)]


@contextlib.contextmanager
def _collected(folder: Path, total: int | None) -> Iterator[dict[int, Outcome]]:
    """Gather the outcomes by job number as they arrive, with a line of progress for each."""
    outcomes: dict[int, Outcome] = {}
    is_over = threading.Event()

    def gather() -> None:
        for file in sorted(folder.glob("*.pickle"), key=lambda file: int(file.stem)):
            outcome = outcomes[int(file.stem)] = pickle.loads(file.read_bytes())
            file.unlink()
            count = f"{len(outcomes)}/{total}" if total else len(outcomes)
            complain(f"[{count}] {outcome.label or 'job'}: {outcome.status}")

    def watch() -> None:
        while not is_over.wait(PROGRESS_SECONDS):
            gather()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield outcomes
    finally:
        is_over.set()
        watcher.join()
    gather()
