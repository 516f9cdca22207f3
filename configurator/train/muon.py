"""Muon for the layers' matrices and AdamW for the rest, with the update of Megatron's own Muon.

Megatron's needs a package that has no wheel for Python 3.11, and is built in another way in nearly
every release. Here each weight has the owner that also saves it: under ZeRO 1 only that replica
keeps its state, updates it, and sends it to the others.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from configurator.recipes import muon
from configurator.recipes.schema import Model, Recipe
from configurator.train.shards import MOMENTS, OptimizerShard, WeightShard, local_weights

# Of the five odd polynomials that take singular values towards 1. They are those of Keller
# Jordan's modded-nanogpt, which Megatron calls "quintic".
_COEFFICIENTS = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
_SMALLEST_NORM = 1e-7
_CLIP_EPSILON = 1e-6  # Megatron's
# Parts of the names of two-dimensional weights that AdamW updates.
_NOT_MATRICES = ("embedding.", "relative_attention_bias.", "output_layer.", muon.STACKED_PROJECTION)


def orthogonalized(matrix: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the matrix with its singular values near 1, by Newton-Schulz iterations in `dtype`."""
    is_tall = matrix.size(0) > matrix.size(1)
    x = matrix.mT if is_tall else matrix
    x = (x / x.norm().clamp_min(_SMALLEST_NORM)).to(dtype)
    for linear, cubic, quintic in _COEFFICIENTS:
        gram = x @ x.mT
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return (x.mT if is_tall else x).float()


class _Matrix(NamedTuple):
    """A rank's part of a weight that Muon updates."""

    master: torch.Tensor
    momentum: torch.Tensor
    group: Any  # the ranks that have the other parts
    split_axis: int | None
    fused_rows: tuple[int, ...]  # of queries, keys and values in turn, if it holds those

    def whole(self, part: torch.Tensor) -> torch.Tensor:
        """Gather the parts. Gated FFNs come out with their rows reordered, which does no harm."""
        if self.split_axis is None:
            return part
        parts = [torch.empty_like(part) for _ in range(self.group.size())]
        dist.all_gather(parts, part, self.group)
        return torch.cat(parts, self.split_axis)

    def own_part(self, whole: torch.Tensor) -> torch.Tensor:
        if self.split_axis is None:
            return whole
        return whole.chunk(self.group.size(), self.split_axis)[int(self.group.rank())]


def _matrix(name: str, weight: WeightShard, master: torch.Tensor, model: Model) -> _Matrix:
    # The checkpoint's shapes tell the split. Transformer Engine marks even whole weights as split.
    shapes = {box.key: box.whole_shape for box in weight.boxes}.values()
    whole_shape = sum(shape[-2] for shape in shapes), max(shape[-1] for shape in shapes)
    split_axis = next((n for n in (0, 1) if whole_shape[n] > master.size(n)), None)
    if ".experts." in name:
        group = parallel_state.get_expert_tensor_parallel_group()
    else:
        group = parallel_state.get_tensor_model_parallel_group()
    fused_rows: tuple[int, ...] = ()
    if name.endswith("linear_qkv.weight") and muon.splits_qkv(model):
        fused_rows = model.heads // model.kv_heads * model.head_dim, model.head_dim, model.head_dim
    return _Matrix(master, torch.zeros_like(master), group, split_axis, fused_rows)


class Muon:
    """Muon with AdamW, behind the part of Megatron's optimizer interface that we use."""

    def __init__(self, recipe: Recipe, chunks: Sequence[Any]) -> None:
        self._settings, self._is_sharded = recipe.training.optimizer, recipe.layout.zero > 0
        self._dtype = torch.float32 if recipe.training.precision == "fp32" else torch.bfloat16
        names = {x: name for chunk in chunks for name, x in chunk.named_parameters()}
        found = {weight.tensor: weight for weight in local_weights(chunks)}
        self._weights = [found[tensor] for tensor in names if tensor.requires_grad]
        kept = (x for x in self._weights if x.is_mine or not self._is_sharded)
        # In fp32 training, a master is the weight's own memory.
        self._masters = [(weight, weight.tensor.detach().float()) for weight in kept]
        self._matrices: dict[torch.Tensor, _Matrix] = {}
        decayed: list[torch.Tensor] = []
        undecayed: list[torch.Tensor] = []
        for weight, master in self._masters:
            name = names[weight.tensor]
            if master.dim() == 2 and not any(part in name for part in _NOT_MATRICES):
                self._matrices[master] = _matrix(name, weight, master, recipe.model)
            else:
                (undecayed if master.dim() == 1 else decayed).append(master)
        self._adam = torch.optim.AdamW(
            [{"params": decayed, "wd_mult": 1.0}, {"params": undecayed, "wd_mult": 0.0}],
            betas=(self._settings.beta1, self._settings.beta2),
            eps=self._settings.eps,
            fused=True,  # or it would make temporary copies of the embeddings
        )
        for master in (*decayed, *undecayed):
            self._adam.state[master] = {name: torch.zeros_like(master) for name in MOMENTS}
        self.set_steps(0)
        self.param_groups = self._adam.param_groups  # the matrices follow the first

    def set_steps(self, steps: int) -> None:
        for master, state in self._adam.state.items():
            state["step"] = torch.tensor(float(steps), device=master.device)

    def local_states(self) -> Iterator[OptimizerShard]:
        for weight, master in self._masters:
            if master in self._matrices:
                moments = {"momentum_buffer": self._matrices[master].momentum}
            else:
                moments = {name: self._adam.state[master][name] for name in MOMENTS}
            yield OptimizerShard(weight, 0, master, moments, is_replicated=not self._is_sharded)

    def get_loss_scale(self) -> float:
        return 1.0

    def scale_loss(self, loss: torch.Tensor) -> torch.Tensor:
        return loss

    def zero_grad(self) -> None:
        for weight in self._weights:
            weight.tensor.grad = None

    @torch.no_grad()
    def step(self) -> tuple[bool, float, None]:
        """Update the weights from their `main_grad`, and return the gradients' norm."""
        gradients = [vars(weight.tensor)["main_grad"].float() for weight, _ in self._masters]
        norm = self._clip(gradients)
        for (_, master), gradient in zip(self._masters, gradients, strict=True):
            master.grad = gradient
        self._adam.step()
        for matrix in self._matrices.values():
            self._update(matrix)
        for weight, master in self._masters:
            master.grad = None
            weight.tensor.copy_(master)
        if self._is_sharded:
            self._send_to_replicas()
        return True, norm, None

    def _clip(self, gradients: Sequence[torch.Tensor]) -> float:
        """Clip Muon's and AdamW's gradients by one norm, to which each weight adds once."""
        squares = torch.zeros((), dtype=torch.float64, device=torch.cuda.current_device())
        for (weight, _), gradient in zip(self._masters, gradients, strict=True):
            if weight.is_mine and not weight.is_copy:
                squares += torch.linalg.vector_norm(gradient).square()
        dist.all_reduce(squares)
        norm, limit = math.sqrt(squares), self._settings.clip_grad
        if 0 < limit < norm + _CLIP_EPSILON:
            for gradient in gradients:
                gradient.mul_(limit / (norm + _CLIP_EPSILON))
        return norm

    def _update(self, matrix: _Matrix) -> None:
        lr, decay = (self.param_groups[0][name] for name in ("lr", "weight_decay"))
        gradient: Any = matrix.master.grad
        matrix.momentum.lerp_(gradient, 1 - muon.MOMENTUM)
        direction = matrix.whole(gradient.lerp(matrix.momentum, muon.MOMENTUM))
        rows, columns = direction.shape
        sizes = matrix.fused_rows or (rows,)
        for block in direction.view(-1, sum(sizes), columns).split_with_sizes(sizes, dim=1):
            update = orthogonalized(block.reshape(-1, columns), self._dtype)
            block.copy_(update.view_as(block)).mul_(muon.UPDATE_RMS * max(update.shape) ** 0.5)
        matrix.master.mul_(1 - lr * decay).add_(matrix.own_part(direction), alpha=-lr)

    def _send_to_replicas(self) -> None:
        sending = [
            dist.broadcast(x.tensor.detach(), group=x.replicas, group_src=x.owner, async_op=True)
            for x in self._weights
        ]
        for work in sending:
            work.wait()
