"""The script that each pod of a TrainJob runs, and the job's files, passed as its arguments."""

import re
from dataclasses import replace

from configurator.engines.command import JOB_FOLDER, RECIPE_NAME, SCRIPT_NAME, Command, Under
from configurator.errors import InputError, shown
from configurator.files.reading import path_exists, read_text, user_path
from configurator.files.recipe_file import recipe_text
from configurator.launchers.torchrun import SAVE_VARIABLE, node_files
from configurator.recipes.schema import Recipe

MAX_FILE_BYTES = 2**17 - 1  # Linux's limit for one argument
_STOPS_NAME = "stops.log"

SCRIPT = f"""\
# Arguments: the job's folder, then the name and the text of each of its files.
set -euo pipefail
export MASTER_ADDR=${{PET_MASTER_ADDR:?the runtime must have a torch policy}}
export MASTER_PORT=$PET_MASTER_PORT NODE_RANK=$PET_NODE_RANK
folder=$1
shift

# All pods write the same files. None replaces one that another may be reading.
mkdir -p "$folder"
draft=$folder/.draft-$NODE_RANK
while [[ $# -gt 0 ]]; do
  file=$folder/$1
  mkdir -p "${{file%/*}}"
  rm -f "$draft"
  printf %s "$2" >"$draft"
  [[ ! -L $file ]] || rm -f "$file"
  ln "$draft" "$file" 2>/dev/null || cmp -s "$draft" "$file" || mv -f "$draft" "$file"
  shift 2
done
rm -f "$draft"

# When one pod is told to stop, all save and then fail. Kubernetes starts failed pods again,
# and would take an exit with 0 for the end of training.
stops=$folder/{_STOPS_NAME}
[[ ! -L $stops ]] || rm -f "$stops"
touch "$stops"
earlier=$(wc -c <"$stops")
told=false
trap 'told=true; echo "$(date) node $NODE_RANK" >>"$stops" || true' TERM
stopping() {{ $told || [[ $(wc -c <"$stops") -gt $earlier ]]; }}

bash "$folder/{SCRIPT_NAME}" &
job=$!
while kill -0 "$job" 2>/dev/null && ! stopping; do sleep 0.5; done
if stopping; then
  trap '' TERM
  # Signal the ranks themselves: an older torchrun would kill them after 30 seconds.
  pkill -TERM -P "$job" 2>/dev/null || kill "$job" 2>/dev/null || true
  SECONDS=0
  while kill -0 "$job" 2>/dev/null && ((SECONDS < {SAVE_VARIABLE})); do sleep 0.5; done
  exit 143
fi
wait "$job"
"""


def literal(text: str) -> str:
    """Escape text for the kubelet, which expands $$ and $(NAME), and garbles $ before UTF-8."""
    return re.sub(r"\$(?=[$(]|[^\0-\x7f])", "$$", text)


def pod_files(recipe: Recipe, command: Command) -> dict[str, str]:
    entrypoint = recipe.launch.entrypoint
    is_used = command.entry_point in (entrypoint, f"./{entrypoint}")
    if entrypoint and is_used and not entrypoint.startswith("/"):
        command = _with_own_script(command, entrypoint)
    files = node_files(command, recipe.cluster, comments=())
    if command.reads_recipe:
        files[RECIPE_NAME] = recipe_text(recipe)
    for name, text in files.items():
        if (size := len(text.encode())) > MAX_FILE_BYTES:
            raise InputError(
                f"{shown(name)} has {size:,} bytes, and a TrainJob carries files of up to "
                f"{MAX_FILE_BYTES:,}. Shorten the settings, or move a script into the image and "
                "give entrypoint its absolute path."
            )
    return files


def _with_own_script(command: Command, entrypoint: str) -> Command:
    path = user_path(entrypoint)
    if not path_exists(entrypoint):
        raise InputError(
            f"entrypoint={shown(entrypoint, 200)}: there is no such file to put into the TrainJob. "
            "For a script in the image or on a volume, give its absolute path."
        )
    taken = (name.partition("/")[0] for name in command.files)
    if path.name in (*taken, SCRIPT_NAME, RECIPE_NAME, _STOPS_NAME):
        raise InputError(
            f"entrypoint={shown(entrypoint, 200)} has the name of one of the job's own files. "
            "Rename it."
        )
    files = {**command.files, path.name: read_text(path)}
    script = Under(JOB_FOLDER, path.name)
    cases = tuple(case._replace(entry_point=script) for case in command.release_cases)
    return replace(command, entry_point=script, release_cases=cases, files=files)
