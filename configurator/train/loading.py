"""A replica's share of each global batch, read ahead by worker processes."""

import os
from collections.abc import Generator, Iterable

import numpy as np
import torch
from megatron.core import parallel_state
from torch.utils.data import DataLoader, Dataset

from configurator.errors import InputError
from configurator.recipes.schema import Recipe
from configurator.train.corpora import Sample
from configurator.train.megatron_fixes import children_ignore_stops, exit_with
from configurator.train.objectives import Batch

LOADER_WORKERS = 2


class _Shares(Dataset[Sample | InputError]):
    """This replica's part of a global batch, which is given as a range of samples."""

    def __init__(self, samples: Dataset[Sample], recipe: Recipe) -> None:
        self.samples, self.layout = samples, recipe.layout
        self.replica = parallel_state.get_data_parallel_rank()

    def __getitem__(self, batch: range) -> Sample | InputError:
        places = np.reshape(batch, (-1, self.layout.dp, self.layout.mbs))[:, self.replica]
        try:
            own = [self.samples[place] for place in places.flatten().tolist()]
        except InputError as error:
            return error  # the loader would bury a raised one in a traceback
        return {name: np.stack([sample[name] for sample in own]) for name in own[0]}


def microbatches(
    samples: Dataset[Sample], recipe: Recipe, batches: Iterable[range], device: torch.device
) -> Generator[list[Batch], None, None]:
    """Yield the micro-batches of each global batch, on the device. Closing it ends the workers."""
    rank = os.getpid()
    loader = DataLoader(
        _Shares(samples, recipe),
        batch_size=None,
        sampler=batches,
        # Arrays go through a pipe; tensors would need shared memory, which containers limit.
        collate_fn=lambda share: share,
        num_workers=LOADER_WORKERS,
        worker_init_fn=lambda _: exit_with(rank),
        multiprocessing_context="fork",
        generator=torch.Generator(),  # or it would draw from the one that dropout uses
    )
    mbs = recipe.layout.mbs
    with children_ignore_stops():
        shares = iter(loader)
    for share in shares:
        if isinstance(share, InputError):
            raise share
        parts = (torch.split(torch.from_numpy(x).to(device), mbs) for x in share.values())
        yield [dict(zip(share, tensors, strict=True)) for tensors in zip(*parts, strict=True)]
