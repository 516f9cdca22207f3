"""The time and memory of each kind of layer, for balancing a pipeline split."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from configurator.blocks.ops import Number
from configurator.cost.constants import Constants
from configurator.cost.layer_bytes import bytes_by_kind
from configurator.cost.layer_time import Timer
from configurator.cost.memory import loss_bytes
from configurator.cost.model_state import model_state, state_bytes
from configurator.cost.shard import Shard
from configurator.cost.stages import mean_stage
from configurator.layouts.columns import Column


class Loads(NamedTuple):
    """The costs of the embedding, each layer, all prediction layers, and the loss, in order."""

    microseconds: Column
    standing_mib: Column  # whatever the micro-batches in flight
    saved_mib: Column  # for each of those


class SplitCosts:
    """The costs of each kind of layer under some layouts, without recomputation or offloading."""

    def __init__(self, shard: Shard, constants: Constants) -> None:
        self.shard, self.constants = shard, constants
        self.stack, timer = shard.job.stack, Timer(shard, constants)
        self.times, self.bytes = timer.layers(self.stack.counts), bytes_by_kind(shard)
        # [kind + 2, layout], with the embedding and the loss last
        self.seconds = self.stacked([x.total.both for x in (*self.times, *timer.ends())])
        self.saved = self.stacked([x.saved for x in self.bytes])

    def stacked(self, values: Sequence[Number]) -> Column:
        """Return numbers and columns as [value, layout]."""
        stacked = np.empty((len(values), len(self.shard.tp)))
        for row, value in zip(stacked, values, strict=True):
            row[:] = value
        return stacked

    def shard_with(self, **values: int) -> Shard:
        """Return the shard with one value for all rows on some axes."""
        changed = {axis: np.array([value]) for axis, value in values.items()}
        return Shard(self.shard.job, self.shard.layouts.replace(**changed))

    def state_with(self, offload: int) -> Column:
        """Return the bytes of a layer of each kind, and of the word embeddings, under ZeRO 1."""
        shard, kinds = self.shard_with(zero=1, offload=offload), len(self.stack.kinds)
        # First stages with one layer, less one with none. Only they spare a prediction layer its
        # own copy of the embeddings.
        one_each, is_first = np.eye(kinds, kinds + 1)[:, :, None], np.ones((1, 1), dtype=bool)
        stages = replace(mean_stage(self.stack, np.ones(1)), layers=one_each, is_first=is_first)
        held = np.asarray(sum(model_state(shard, stages)[:3]))
        layers = held[:-1] - held[-1]
        return self.stacked([*layers, state_bytes(shard, shard.word_parameters, 0)])

    @cached_property
    def state(self) -> Column:
        return self.state_with(offload=0)

    @cached_property
    def loss_bytes(self) -> Column:
        return np.asarray(loss_bytes(self.shard))

    def loads(self, row: int) -> Loads:
        """Return the loads under one layout. Which split is best depends on its tp, ep and mbs."""
        stack = self.stack

        def in_order(first: float, kinds: Column, mtp: float, last: float, unit: float) -> Column:
            mtp = (kinds[-1] * stack.mtp_layers + mtp) * stack.has_mtp
            loads = np.hstack([first, kinds[list(stack.order)], mtp, last])
            return np.asarray(np.round(loads / unit), dtype=np.int64)

        seconds, state = self.seconds[:, row], self.state[:, row]
        words = state[-1]
        return Loads(
            in_order(seconds[-2], seconds[:-2], 0, seconds[-1], 1e-6),
            in_order(words, state[:-1], words, words + self.loss_bytes[row], 2**20),
            in_order(0, self.saved[:, row], 0, 0, 2**20),
        )
