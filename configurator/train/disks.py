"""How ranks work together on the files that all of them read."""

import functools
import os
from typing import Any

import torch.distributed as dist

from configurator.train.rank import TIMEOUT

# A launcher sets it where the nodes share no folder.
OWN_DISKS_VARIABLE = "CONFIGURATOR_OWN_DISKS"


def writes_for_others() -> bool:
    """Tell whether this is rank 0 or, where the nodes share no disk, the first rank of a node."""
    if os.environ.get(OWN_DISKS_VARIABLE):
        return os.environ["LOCAL_RANK"] == "0"
    return dist.get_rank() == 0


@functools.cache
def host_group() -> Any:
    """Return a group of all ranks that talks through host memory, so that a save needs no GPU's."""
    return dist.new_group(backend="gloo", timeout=TIMEOUT)
