"""The nodes and GPUs that a script's header asks a scheduler for, as sbatch's flags."""

import re
import shlex

MAX_DIRECTIVES = 200

_SBATCH = re.compile(r"^#SBATCH[ \t]+(.{1,1000})", re.MULTILINE)
# PBS Pro writes select=4:ngpus=8, and Torque nodes=4:ppn=32:gpus=8. A + joins unlike nodes.
_PBS = re.compile(r"^#PBS[ \t].{0,200}?\b(?:select|nodes)=(\d{1,6})([^\s+]{0,500})(?!\S)", re.M)


def sbatch_words(text: str) -> list[str]:
    words = []
    for line in _SBATCH.findall(text)[:MAX_DIRECTIVES]:
        try:
            words += shlex.split(line, comments=True)
        except ValueError:  # an open quote
            words += line.split()
    return words


def pbs_as_sbatch_words(text: str) -> list[str]:
    if not (request := _PBS.search(text)):
        return []
    gpus = re.search(r":n?gpus=(\d{1,4})\b", request[2])
    return [f"--nodes={request[1]}", *([f"--gpus-per-node={gpus[1]}"] if gpus else [])]
