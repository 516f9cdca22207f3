"""launch.sh: the command under torchrun, started once on every node, or by itself."""

import re
from collections.abc import Sequence
from dataclasses import replace

from configurator.engines import command_of
from configurator.engines.command import JOB_FOLDER, SCRIPT_NAME, Command, Program, Under
from configurator.files.manifest import Content
from configurator.files.recipe_file import comment_lines
from configurator.launchers import racks
from configurator.launchers.launcher import Launcher, checkout_hint, s3_warnings
from configurator.launchers.release_check import ENTRY_VARIABLE, release_lines
from configurator.launchers.shell import LITERAL_TEXT, one_flag_a_line, quoted
from configurator.recipes.schema import Cluster, Recipe

SAVE_SECONDS = 600  # from SIGTERM to SIGKILL; Kubernetes and torchrun each allow 30 by default
SAVE_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
_UNTEMPLATED = r"""# torchrun would replace $$ and $local_rank.
for job_n in "${!job_words[@]}"; do
  case ${job_words[job_n]} in
    *\$\$* | *local_rank*) job_words[job_n]=${job_words[job_n]//\$/\$\$} ;;
  esac
done"""
_WITHOUT_COLON = f"""job_imports=${JOB_FOLDER}
if [[ $job_imports == *:* ]]; then  # PYTHONPATH cannot hold a colon
  job_imports=$(mktemp -d)/job
  ln -s "${JOB_FOLDER}" "$job_imports"
fi"""


def save_seconds(recipe: Recipe) -> int:
    """Return how long the ranks have to save a checkpoint after SIGTERM."""
    own = recipe.launch.env.get(SAVE_VARIABLE, "")
    return int(own) if re.fullmatch("[0-9]{1,9}", own) else SAVE_SECONDS


def node_files(
    command: Command, cluster: Cluster, comments: Sequence[str], *, as_rank: bool = False
) -> dict[str, str]:
    """Return launch.sh and the engine's files. With `as_rank`, it starts a rank, not a node."""
    lines = [
        "set -euo pipefail",
        "",
        f'{JOB_FOLDER}=$(CDPATH="" cd -- "$(dirname -- "${{BASH_SOURCE[0]}}")" && pwd)',
        f"export {JOB_FOLDER}",
    ]
    lines += [f"export {name}={quoted(value)}" for name, value in command.env.items()]
    lines += _python_path(command)
    for variable, folder in command.folders.items():
        lines.append(f"[[ -n ${{{variable}:-}} ]] || {variable}={quoted(folder.default)}")
    if command.release_cases:
        lines += release_lines(command)
        command = replace(command, entry_point=Under(ENTRY_VARIABLE, ""))
    for folder in command.folders.values():
        lines.append(
            f"[[ -f {quoted(command.entry_point)} ]] || echo {quoted(folder.if_missing)} >&2"
        )
    for variable, words in command.lookups.items():
        lines += ["", f"{variable}=$({' '.join(map(quoted, words))})", f"export {variable}"]
    if as_rank:
        lines += _as_rank(command)
    elif command.on_one_node and cluster.nodes == 1:
        lines += _by_itself(command, command.on_one_node)
    else:
        lines += _under_torchrun(command, cluster)
    usage = "Arguments are passed on."
    if as_rank:
        usage = f"srun starts it once for each GPU. {usage}"
    elif cluster.nodes > 1:
        usage = f"Run it on each of {cluster.nodes} nodes, with MASTER_ADDR and NODE_RANK. {usage}"
    if _looks_like_shell_code(command):
        lines.insert(0, LITERAL_TEXT)
    head = "#!/usr/bin/env bash\n" + comment_lines([*comments, usage])
    return {**command.files, SCRIPT_NAME: head + "\n".join(lines) + "\n"}


def _python_path(command: Command) -> list[str]:
    if not command.python_path:
        return []
    folders = ":".join(quoted(Under("job_imports", folder)) for folder in command.python_path)
    return [_WITHOUT_COLON, f'export PYTHONPATH={folders}"${{PYTHONPATH:+:$PYTHONPATH}}"']


def _preparations(command: Command) -> list[str]:
    return [" ".join(map(quoted, words)) for words in command.preparations]


def _by_itself(command: Command, program: Program) -> list[str]:
    words = " ".join(map(quoted, [program.name, command.entry_point, *command.arguments]))
    return [
        "",
        f"if ! command -v {quoted(program.name)} >/dev/null; then",
        f"  echo {quoted(program.if_missing)} >&2",
        "  exit 127",
        "fi",
        *_preparations(command),
        f'exec {words} "$@"',
    ]


def _under_torchrun(command: Command, cluster: Cluster) -> list[str]:
    # Without --, torchrun would take a script's flag that abbreviates one of its own.
    start = f"--module -- {quoted(command.module)}" if command.module else "--"
    return [
        *_job_arguments(command),
        *_rendezvous(command, cluster),
        "",
        *_preparations(command),
        f'job_words=({one_flag_a_line([command.entry_point])[0]} "${{job_arguments[@]}}" "$@")',
        _UNTEMPLATED,
        "# The seconds that ranks have to save after SIGTERM.",
        f"export {SAVE_VARIABLE}=${{{SAVE_VARIABLE}:-{SAVE_SECONDS}}}",
        f'exec torchrun "${{job_rendezvous[@]}}" {start} "${{job_words[@]}}"',
    ]


def _as_rank(command: Command) -> list[str]:
    start = f'exec python -- {quoted(command.entry_point)} "${{job_arguments[@]}}" "$@"'
    return [*_job_arguments(command), *_preparations(command), start]


def _job_arguments(command: Command) -> list[str]:
    lines = (f"  {line}" for line in one_flag_a_line(command.shared_arguments))
    return ["", "job_arguments+=(" if command.release_cases else "job_arguments=(", *lines, ")", ""]


def _looks_like_shell_code(command: Command) -> bool:
    defaults = (folder.default for folder in command.folders.values())
    first = (word for words in (*command.lookups.values(), *command.preparations) for word in words)
    words = (*command.arguments, *command.env.values(), *defaults, *first)
    return any(isinstance(word, str) and set(word) & set("$`\\~") for word in words)


def _rendezvous(command: Command, cluster: Cluster) -> list[str]:
    lines, processes = [], str(command.processes_per_node)
    place = ["--master-addr 127.0.0.1"]
    if cluster.nodes > 1:
        last = cluster.nodes - 1
        lines += [
            ': "${MASTER_ADDR:?set it to the host name of node 0}"',
            f': "${{NODE_RANK:?set it to the number of this node, from 0 to {last}}}"',
        ]
        place = ['--node-rank "$NODE_RANK"', '--master-addr "$MASTER_ADDR"']
        if rest := cluster.gpus % command.processes_per_node:
            lines.append(
                f"if [[ $NODE_RANK == {last} ]]; then job_gpus={rest}; "
                f"else job_gpus={processes}; fi"
            )
            processes = '"$job_gpus"'
    flags = [f"--nnodes {cluster.nodes}", f"--nproc-per-node {processes}", *place]
    flags.append('--master-port "${MASTER_PORT:-29500}"')
    return [*lines, "job_rendezvous=(", *(f"  {flag}" for flag in flags), ")"]


def _files(recipe: Recipe, comments: Sequence[str]) -> dict[str, Content]:
    return {**node_files(command_of(recipe), recipe.cluster, comments)}


def _hint(recipe: Recipe, folder_text: str) -> str:
    script, nodes = quoted(f"{folder_text}/{SCRIPT_NAME}"), recipe.cluster.nodes
    if nodes == 1:
        return f"Next: {checkout_hint(recipe)}{script}"
    place = f"MASTER_ADDR=<node 0> NODE_RANK=<0..{nodes - 1}>"
    return f"Next, on each of the {nodes} nodes: {checkout_hint(recipe)}{place} {script}"


def _warnings(recipe: Recipe) -> list[str]:
    return s3_warnings(recipe) + racks.placement_warnings(recipe, "Number the nodes rack by rack.")


LAUNCHER = Launcher(
    refusals=lambda _: (), files=_files, hint=_hint, settings=(), warnings=_warnings
)
