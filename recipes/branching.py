"""Checkpoint paths of a branch: a learning-rate decay that starts from another run, its trunk."""

import re
from pathlib import PurePosixPath

from configurator.errors import shown
from configurator.fields import FieldError


def step_of_checkpoint(folder: str) -> int:
    """Return the step in a checkpoint's name. Planning may not be able to see the folder."""
    match = re.fullmatch(r"(?:step-|iter_)([0-9]{1,12})", PurePosixPath(folder).name)
    if not (match and int(match[1])):
        raise FieldError(
            f"branch={shown(folder, 200)} must name the checkpoint of one step, such as "
            "run/checkpoints/step-0004000, or iter_0004000 on Megatron-LM and Bridge."
        )
    return int(match[1])


def trunk_folder(branch: str) -> str:
    """Return the folder with all of the trunk's checkpoints."""
    return str(PurePosixPath(branch).parent)
