"""job.sbatch: starts launch.sh on every node, and requeues the job before its time runs out."""

import re
from collections.abc import Sequence

from configurator.engines import command_of
from configurator.engines.command import SCRIPT_NAME, Command
from configurator.errors import shown
from configurator.files.manifest import Content
from configurator.files.recipe_file import comment_lines
from configurator.launchers import pyxis, racks
from configurator.launchers.launcher import Launcher, checkout_hint, job_name, s3_warnings
from configurator.launchers.shell import LITERAL_TEXT, quoted
from configurator.launchers.torchrun import node_files, save_seconds
from configurator.recipes.schema import Recipe

SBATCH_NAME = "job.sbatch"
CPUS_PER_GPU = 4  # on a shared node: the rank, its data loaders, and NCCL's threads
_MAX_SIGNAL_SECONDS = 65535  # sbatch's limit
_COUNTING_FLAG = re.compile(r"--(nodes|ntasks|ntasks-per-node)(?==|$)|-[Nn]")

_PRELUDE = f"""\
set -euo pipefail

# sbatch runs a copy of this file, and only Slurm knows where the original is.
script=${{BASH_SOURCE[0]}}
if [[ $script == */slurm_script ]]; then
  script=$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %o)
  [[ -f $script ]] || script=${{script%" $*"}}
fi
job_dir=$(CDPATH="" cd -- "$(dirname -- "$script")" && pwd)
if [[ ! -f $job_dir/{SCRIPT_NAME} ]]; then
  echo "{SCRIPT_NAME} is not in $job_dir. Submit this file by name, from beside it." >&2
  exit 2
fi

# The first host of the node list: r[1-2]n[01-02],x gives r1n01.
MASTER_ADDR=$(sed -E 's/\\[([0-9]+)[^]]*\\]/\\1/g; s/,.*//' <<<"$SLURM_JOB_NODELIST")
export MASTER_ADDR MASTER_PORT=${{MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}}

# Runs a command to its end, and calls $1 when Slurm warns of the time limit.
supervise() {{
  local on_warning=$1 interrupted=1 status
  trap '' USR2
  "${{@:2}}" &
  child=$!
  trap 'interrupted=1 warned=1; "$on_warning" || :' USR2
  trap 'interrupted=1' TERM
  while ((interrupted)); do
    interrupted=0 status=0
    wait "$child" || status=$?
  done
  return "$status"
}}
warn_tasks() {{
  echo "The time limit is near, so the ranks are told to save and stop." >&2
  scancel --signal=USR2 "$SLURM_JOB_ID"
}}
"""
# After a SIGTERM of its own torchrun fails, and an older one kills its ranks within 30 s.
_STOP_BELOW_TORCHRUN = 'pkill -TERM -P "$child"'
_STOP_RANK = 'kill -TERM "$child"'
_ENDING = f"""\
warned=0
task="$(declare -f supervise stop_ranks run_task); run_task \\"\\$@\\""
supervise warn_tasks srun "${{step[@]}}" bash -c "$task" task "$job_dir/{SCRIPT_NAME}" "$@"
# The ranks have saved and left with 0. The next run goes on from there.
if ((warned)); then scontrol requeue "$SLURM_JOB_ID"; fi
"""


def _files(recipe: Recipe, comments: Sequence[str]) -> dict[str, Content]:
    command = command_of(recipe)
    on_nodes = node_files(command, recipe.cluster, comments, as_rank=command.task_per_gpu)
    sbatch = sbatch_text(recipe, comments, task_per_gpu=command.task_per_gpu, command=command)
    return {**on_nodes, SBATCH_NAME: sbatch}


def sbatch_text(
    recipe: Recipe, comments: Sequence[str], *, task_per_gpu: bool, command: Command | None = None
) -> str:
    """Return job.sbatch. `command` is the engine's, or None if launch.sh runs the user's."""
    usage = f"Submit it with sbatch. Arguments after its name are passed on to {SCRIPT_NAME}."
    lines = [
        "#!/usr/bin/env bash",
        comment_lines([*comments, usage]).rstrip("\n"),
        *(f"#SBATCH {directive}" for directive in _directives(recipe, task_per_gpu)),
        LITERAL_TEXT,
        _PRELUDE.rstrip("\n"),
        f"stop_ranks() {{ {_STOP_RANK if task_per_gpu else _STOP_BELOW_TORCHRUN}; }}",
        'run_task() { NODE_RANK=$SLURM_NODEID supervise stop_ranks bash "$@"; }',
        "",
        "step=(--export=ALL --kill-on-bad-exit=1)",
        *pyxis.container_lines(recipe, command),
        _ENDING,
    ]
    return "\n".join(lines)


def _directives(recipe: Recipe, task_per_gpu: bool) -> list[str]:
    cluster, launch = recipe.cluster, recipe.launch
    on_cpu, ranks = cluster.gpu.is_cpu, cluster.ranks_per_node
    tasks = ranks if task_per_gpu else 1
    whole_nodes = not on_cpu and ranks == cluster.gpus_per_node
    limit = launch.time_limit_seconds
    options = {
        "job-name": job_name(recipe),
        "account": launch.account,
        "partition": launch.partition,
        "time": limit and _clock(limit),
        "nodes": cluster.nodes,
        "segment": _segment_option(recipe),
        "ntasks-per-node": tasks,
        "gpus-per-node": None if on_cpu else ranks,
        "cpus-per-task": None if whole_nodes else ranks // tasks * (1 if on_cpu else CPUS_PER_GPU),
        "exclusive": whole_nodes or None,
        "mem": 0 if whole_nodes else None,  # all of it
        "signal": f"B:USR2@{_warning_seconds(recipe)}",
        "requeue": True,
        "open-mode": "append",
    }
    lines = [
        f"--{name}" if value is True else f"--{name}={_directive_word(str(value))}"
        for name, value in options.items()
        if value is not None
    ]
    for word in launch.sbatch_args:  # last, so that they win
        if word.startswith("-"):
            lines.append(_directive_word(word))
        else:
            lines[-1] += f" {_directive_word(word)}"
    # sbatch before 24.05 refuses the option, even with the 0 that means none.
    return [line for line in lines if not re.fullmatch("--segment[= ]0", line)]


def _warning_seconds(recipe: Recipe) -> int:
    """Return how long before the time limit the ranks are told to save."""
    seconds, limit = (
        min(save_seconds(recipe), _MAX_SIGNAL_SECONDS),
        recipe.launch.time_limit_seconds,
    )
    return min(seconds, limit // 4) if limit else seconds


def _own_segment(recipe: Recipe) -> int | None:
    """Return the --segment that `sbatch_args` sets, if any."""
    sizes = re.findall(r"(?:^|\n)--segment[=\n](\d{1,9})", "\n".join(recipe.launch.sbatch_args))
    return int(sizes[-1]) if sizes else None


def _segment_option(recipe: Recipe) -> int | None:
    """Return the --segment to ask for, or None. A segment of 1 would only scatter the job."""
    nodes = racks.segment_nodes(recipe)
    return None if nodes == 1 or _own_segment(recipe) is not None else nodes


def _clock(seconds: int) -> str:
    hours, minutes = divmod(-(-seconds // 60), 60)
    days, hours = divmod(hours, 24)
    clock = f"{hours:02}:{minutes:02}:00"
    return f"{days}-{clock}" if days else clock


def _directive_word(text: str) -> str:
    """Quote a word for a #SBATCH line, which knows quotes and backslashes but no variables."""
    if re.fullmatch(r"[\w@%+=:,./-]+", text):
        return text
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def _refusals(recipe: Recipe) -> list[str]:
    launch = recipe.launch
    problems = pyxis.refusals(launch)
    problems += [
        f"sbatch_args={shown(word)} cannot stand in a #SBATCH line, which ends at a line break"
        for word in launch.sbatch_args
        if not word.isprintable()
    ]
    if launch.sbatch_args and not launch.sbatch_args[0].startswith("-"):
        problems.append(f"sbatch_args={shown(launch.sbatch_args[0])} must be a flag, as --qos=high")
    if (launch.time_limit_seconds or 60) < 60:
        problems.append(f"time_limit={launch.time_limit} must be 1m or more: Slurm counts minutes")
    return problems


def _warnings(recipe: Recipe) -> list[str]:
    flags = filter(None, map(_COUNTING_FLAG.match, recipe.launch.sbatch_args))
    warnings = [
        f"sbatch_args sets {flag[0]}, but {SCRIPT_NAME} expects the planned nodes and tasks. "
        "To change those, plan again with gpus= and gpus_per_node=."
        for flag in flags
    ]
    if segment := racks.segment_nodes(recipe):
        own = _own_segment(recipe)
        warnings += racks.split_warnings(recipe, segment if own is None else max(own, 1))
    return [*s3_warnings(recipe), *pyxis.warnings(recipe), *warnings]


def _hint(recipe: Recipe, folder_text: str) -> str:
    script = f"{folder_text}/{SBATCH_NAME}"
    if script.startswith("-"):
        script = f"./{script}"
    return f"Next: {checkout_hint(recipe)}sbatch {quoted(script)}"


LAUNCHER = Launcher(
    refusals=_refusals,
    files=_files,
    hint=_hint,
    settings=("job_name", "account", "partition", "time_limit", "image", "mounts", "sbatch_args"),
    warnings=_warnings,
)
