"""A Slurm job in a container: Pyxis's flags, with a mount for each path that the recipe names.

job.sbatch works the mounts out as it starts, since only the cluster knows which paths exist there,
where their links lead, and which folder the job was submitted from.
"""

from collections.abc import Iterator

from configurator.engines.command import Command, Under
from configurator.engines.convert_weights import INIT_VARIABLE
from configurator.engines.initial_weights import starts_from_weights
from configurator.engines.megatron_data import corpus_prefix
from configurator.errors import shown
from configurator.launchers import containers
from configurator.launchers.shell import quoted
from configurator.recipes.branching import trunk_folder
from configurator.recipes.schema import Launch, Recipe

# Code below these is the image's, such as /opt/Megatron-Bridge, whatever the host has there.
_SOFTWARE_FOLDERS = ("/opt/", "/usr/")

_FUNCTIONS = r"""
absolute() { if [[ $1 == /* ]]; then path=${1%/}; else path=$PWD/${1%/}; fi; }
is_given() {
  local place
  for place in ${given[@]+"${given[@]}"}; do [[ $1/ != "$place"/* ]] || return 0; done
  return 1
}
# Mounts a path under its own name, unless that would hide a part of the image.
mount_as_is() {
  local path=$1 plain place
  # Pyxis splits at commas and colons, and hands the rest to a shell.
  while [[ $path == *[,:\$\`\"]* ]]; do path=${path%/*}; done
  plain=$(realpath -ms -- "$path/")
  if is_given "$plain"; then return 0; fi
  for place in "${in_image[@]}"; do [[ $place/ != "${plain%/}"/* ]] || return 1; done
  [[ $mounts, == *",$path:$path,"* ]] || mounts+=",$path:$path"
}
# Mounts a folder, or that of a file, and the places that links lead to from there.
mount_resolved() {
  local folder=$1 target
  [[ -e $1 ]] || return 0
  [[ -d $1 ]] || folder=${1%/*}
  if mount_as_is "$folder"; then
    mount_as_is "$(realpath -- "$folder/")" || :
  else
    mount_as_is "$1" || echo "$1 is not mounted: that would hide a part of the image." >&2
  fi
  if [[ -L $1 && ! -d $1 ]]; then
    target=$(readlink -- "$1")
    [[ $target == /* ]] || target=$folder/$target
    mount_resolved "$target"
  fi
}
# A path that the host lacks may be the image's, or a name on the Hugging Face hub.
reads() {
  local path entry
  absolute "$1"
  for entry in "$path" "$path".bin "$path".idx; do mount_resolved "$entry"; done
  for entry in "$path"/*; do [[ ! -L $entry ]] || mount_resolved "$entry"; done
}
writes() {
  local path plain
  absolute "$1"
  plain=$(realpath -ms -- "$path/")
  if ! is_given "$plain" && ! { mkdir -p -- "$path" && mount_as_is "$path"; }; then
    echo "$1 cannot be mounted, and would be lost with the container. Name it in mounts=." >&2
    exit 2
  fi
  reads "$path"
}
"""


def _mount_texts(launch: Launch) -> list[str]:
    return [mount if ":" in mount else f"{mount}:{mount}" for mount in launch.mounts]


def _mounts(launch: Launch) -> list[containers.Mount]:
    fields = (f"{text}:".split(":")[:3] for text in _mount_texts(launch))
    return [
        containers.Mount(source, containers.normal_path(path), "ro" in flags.split("+"))
        for source, path, flags in fields
    ]


def container_lines(recipe: Recipe, command: Command | None) -> list[str]:
    """Return the lines of job.sbatch that run it in a container, with its mounts.

    `command` is None if launch.sh runs a command of the user's.
    """
    launch = recipe.launch
    if not launch.image:
        return []
    named = sorted(set(_named_paths(recipe, command)))  # a folder before those inside it
    variables = list(command.folders) if command else []
    given = " ".join(quoted(str(mount.path)) for mount in _mounts(launch))
    lines = [
        "",
        "# The container gets the paths that the job names. Those `given` by mounts= come last.",
        f"mounts='' given=({given})",
        "in_image=(/bin /etc /lib /opt /usr/bin /usr/lib /usr/local/bin /usr/share /var)",
        _FUNCTIONS.strip("\n"),
        *(_checkout_lines(command) if command else ()),
        'reads "$job_dir"',
        'mount_resolved "$PWD"',
        *(f'[[ -z ${x.lower()} ]] || reads "${x.lower()}"' for x in variables),
    ]
    if starts_from_weights(recipe) and not recipe.training.init and command:
        lines.append(f'[[ -z ${{{INIT_VARIABLE}:-}} ]] || reads "${INIT_VARIABLE}"')
    if any(_is_at_home(path) for path, _ in named):  # enroot would make ~ mean /root
        lines.append('mount_resolved "$HOME"')
        variables.append("HOME")
    lines += [f"{function} {_path_word(path)}" for path, function in named]
    lines += [f"mounts+={quoted(f',{text}')}" for text in _mount_texts(launch)]  # last, so they win
    lines += [
        f"image={quoted(launch.image)}",
        'step+=(--container-image="$image" --container-mounts="${mounts#,}")',
        'step+=(--container-workdir="$PWD")',
    ]
    if variables:
        kept = " ".join(f'${{{name}:+"{name}=${name}"}}' for name in variables)
        lines.append(f"step+=(env {kept})  # Pyxis would let the image's values win")
    return lines


def _named_paths(recipe: Recipe, command: Command | None) -> Iterator[tuple[str, str]]:
    """Yield each path that the recipe names, with the bash function that mounts it."""
    training = recipe.training
    read = [corpus_prefix(source.path) for source in training.data]
    read += filter(None, (training.tokenizer, training.init))
    read += [trunk_folder(training.branch)] if training.branch else []
    script = recipe.launch.entrypoint
    is_run = command and command.entry_point in (script, f"./{script}")
    if script and is_run and not script.startswith(_SOFTWARE_FOLDERS):
        read.append(script)
    written = containers.written_folders(recipe).values()
    for function, paths in (("reads", read), ("writes", written)):
        yield from ((path, function) for path in paths if "://" not in path)


def _checkout_lines(command: Command) -> Iterator[str]:
    """Yield the lines that find the checkout, so that no mount hides one in the image."""
    for variable, folder in command.folders.items():
        name = variable.lower()
        if variable in command.env:
            yield f"{name}={quoted(command.env[variable] or folder.default)}"
        else:
            yield f"{name}=${{{variable}:-}}"
            yield f"[[ -n ${name} ]] || {name}={quoted(folder.default)}"
        tests = [f"${name} == {start}*" for start in _SOFTWARE_FOLDERS]
        cases = (case.entry_point for case in command.release_cases)
        scripts = dict.fromkeys(
            x.name for x in (command.entry_point, *cases) if isinstance(x, Under)
        )
        tests.append(" && ".join(f"! -f ${name}/{quoted(script)}" for script in scripts))
        yield f"if [[ {' || '.join(tests)} ]]; then"
        yield f'  is_given "${name}" || in_image+=("${name}")'
        yield f"  {name}=''"
        yield "fi"


def _is_at_home(path: str) -> bool:
    return f"{path}/".startswith("~/")


def _path_word(path: str) -> str:
    return f'"$HOME"{quoted(path[1:])}' if _is_at_home(path) else quoted(path)


def refusals(launch: Launch) -> list[str]:
    problems = [
        f"mounts={shown(mount)} must be a path, or host:container, without a comma"
        for mount in launch.mounts
        if "," in mount or not mount.startswith(("/", "./", "../"))
    ]
    if launch.mounts and not launch.image:
        problems.append("mounts are for a container. Set image=, or leave them out")
    return problems


def warnings(recipe: Recipe) -> list[str]:
    if not recipe.launch.image:
        return []
    mounts = _mounts(recipe.launch)

    def is_outside(path: str) -> bool:
        return bool(containers.mount_under(path, mounts)) or not path.startswith(_SOFTWARE_FOLDERS)

    lead = "Nothing is mounted for these, so add to mounts= any that the image lacks"
    return [
        *containers.image_warnings(recipe, is_outside=is_outside, for_launcher=["pkill"]),
        *(f"{problem}." for problem in containers.read_only_folders(recipe, mounts)),
        *containers.index_warnings(recipe, mounts),
        *containers.unmounted_warnings(lead, containers.passed_paths(recipe), mounts),
    ]
