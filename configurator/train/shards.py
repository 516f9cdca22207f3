"""Where a rank's weights and optimizer state lie in the whole tensors of a checkpoint.

Megatron's optimizers each store their state in a way of their own, which ties a checkpoint to one
ZeRO stage and one placement of the experts. Here it takes the names and shapes of its weights.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

from configurator.train.stored_tensors import Box
from configurator.train.weights import sharded_weights

MOMENTS = ("exp_avg", "exp_avg_sq")  # Adam's


class WeightShard(NamedTuple):
    tensor: torch.Tensor
    boxes: list[Box]  # two for a gated FFN, whose gate and up halves are stored apart
    is_copy: bool  # another stage or tp rank has the same values, and saves them
    replicas: Any  # the data-parallel group that shares it
    owner: int  # which of those writes and reads it for all

    @property
    def is_mine(self) -> bool:
        return bool(self.owner == self.replicas.rank())

    def cut(self, prefix: str, values: torch.Tensor, start: int) -> Iterator[Box]:
        """Yield boxes over `values`, which stand for this weight's flat range from `start` on."""
        flat = values.detach().view(-1)
        for box in self.boxes:
            first = int(box.data.storage_offset() - self.tensor.storage_offset())
            low, high = max(start, first), min(start + len(flat), first + box.data.numel())
            if low < high:
                yield from box.cut(prefix + box.key, flat[low - start : high - start], low - first)


class OptimizerShard(NamedTuple):
    """What this rank's optimizer holds for a flat range of one weight."""

    weight: WeightShard
    start: int
    master: torch.Tensor  # in fp32 training, the weight's own memory
    moments: dict[str, torch.Tensor]
    is_replicated: bool


def local_weights(chunks: Sequence[Any]) -> list[WeightShard]:
    """List this rank's weights, shared out among the replicas so that each owns a like amount."""
    dense = parallel_state.get_data_parallel_group(with_context_parallel=True)
    experts = parallel_state.get_expert_data_parallel_group()
    groups = {True: dense, False: experts}
    owned = {is_dense: [0] * group.size() for is_dense, group in groups.items()}
    weights = []
    for shard in sorted(nested_values(sharded_weights(chunks)), key=lambda x: -x.data.numel()):
        is_dense = getattr(shard.data, "allreduce", True)
        counts = owned[is_dense]
        owner = counts.index(min(counts))
        counts[owner] += shard.data.numel()
        parts = nested_values(shard.build()) if isinstance(shard, ShardedTensorFactory) else [shard]
        boxes = [_box(part, shard.data) for part in parts]
        is_copy = any(shard.replica_id[:2])  # the ids count along pp, tp and dp
        weights.append(WeightShard(shard.data, boxes, is_copy, groups[is_dense], owner))
    return weights


def _box(shard: Any, weight: torch.Tensor) -> Box:
    data = shard.data.detach()
    shares_memory = data.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr()
    if not (shares_memory and data.is_contiguous()):
        raise NotImplementedError(f"Megatron rearranges {shard.key} to save it.")
    return Box(
        shard.key,
        tuple(map(int, shard.global_shape)),
        tuple(map(int, shard.global_offset)),
        data.view(*[1] * shard.prepend_axis_num, *data.shape),  # axes for the layer and the expert
        shard.allow_shape_mismatch,
    )


def optimizer_parts(optimizer: Any) -> list[Any]:
    """List the optimizers of dense weights and of experts; a stage may have nothing for one."""
    parts = getattr(optimizer, "chained_optimizers", [optimizer])
    return [part for part in parts if not part.is_stub_optimizer]


def adams_of(part: Any) -> list[Any]:
    """List the optimizers that hold a part's state: one, or those that offloading split it into."""
    return list(getattr(part.optimizer, "sub_optimizers", [part.optimizer]))


def local_states(optimizer: Any, weights: Sequence[WeightShard]) -> Iterator[OptimizerShard]:
    for part in optimizer_parts(optimizer):
        is_sharded = isinstance(part, DistributedOptimizer)
        states = {master: x for adam in adams_of(part) for master, x in adam.state.items()}
        masters_on_host = getattr(part.optimizer, "param_to_inner_param", {})
        for weight in weights:
            master, start = getattr(weight.tensor, "main_param", weight.tensor), 0
            if is_sharded:
                if weight.tensor not in part.model_param_gbuf_map:
                    continue
                group, place = part.model_param_group_index_map[weight.tensor]
                master = part.optimizer.param_groups[group]["params"][place]
                master = masters_on_host.get(master, master)
                start = part._get_model_param_range_map(weight.tensor)["param"].start
            if state := states.get(master):
                moments = {name: state[name] for name in MOMENTS}
                yield OptimizerShard(weight, start, master, moments, is_replicated=not is_sharded)
