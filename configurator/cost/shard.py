"""What one GPU holds and handles of a job, under each layout."""

import copy
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from configurator.blocks.ops import (
    DECODER_SEQ,
    ETP,
    GATHERED,
    KV_HEADS,
    ROUTED,
    SELECTIVE_MODULES,
    SEQ,
    SP,
    TP,
    VOCAB,
    Number,
    Op,
    Scores,
    Tensor,
)
from configurator.cost.job import Job
from configurator.layouts.columns import (
    ALL_LAYERS,
    SELECTIVE,
    USUAL_MODULES,
    Column,
    Layouts,
    encoded,
    has_module,
    recomputed_share,
)
from configurator.layouts.rules import data_parallel
from configurator.layouts.software import overlaps_tp, within_link_domain
from configurator.sizing.counts import padded, trained_linears, weights_of


class Held(NamedTuple):
    """Numbers of parameters on one GPU."""

    dense: Number
    expert: Number
    split: Number  # those of the dense ones that tp splits, embeddings aside

    @property
    def total(self) -> Number:
        return self.dense + self.expert


class Shard:
    """One GPU's part of a job, as columns with a row for each layout."""

    def __init__(self, job: Job, layouts: Layouts) -> None:
        self.job, self.layouts = job, layouts
        self.tp, self.cp = layouts.tp.astype(float), layouts.cp.astype(float)
        self.dp = data_parallel(job.gpus, layouts)
        self.microbatches = np.maximum(np.ceil(job.gbs / (layouts.mbs * self.dp)), 1)
        self.timed_microbatches = self.microbatches
        if np.any(job.mean_gbs):
            self.timed_microbatches = job.mean_gbs / (layouts.mbs * self.dp)
        # How many ways the tensors between two blocks are split.
        self.sp = np.where(layouts.sequence_parallel, self.tp, 1.0)
        vocab = padded(job.stack.output_layer.output.width, layouts.tp)
        self.vocab = np.where(job.padded_vocab, job.padded_vocab, vocab) / self.tp
        self._rows = {
            rows: layouts.mbs * self.length(rows) / self.cp for rows in (SEQ, DECODER_SEQ)
        }
        self._recomputes: dict[str, Column] = {}

    def length(self, rows: str) -> Number:
        """Return the tokens of a whole sequence."""
        return self.job.decoder_seq if rows == DECODER_SEQ else self.job.seq

    def rows(self, tensor: Tensor) -> Number:
        """Return the rows of one micro-batch, before sequence parallelism splits them."""
        if tensor.rows == ROUTED:  # routing is even, and etp ranks all see the same rows
            return self._rows[SEQ] / self.sp * tensor.top_k * self.layouts.etp
        return self._rows[tensor.rows]

    def width(self, tensor: Tensor) -> Number:
        if tensor.split == TP:
            return tensor.width / self.tp
        if tensor.split == KV_HEADS:
            return tensor.width / np.minimum(self.tp, tensor.heads)
        if tensor.split == ETP:
            return tensor.width / self.layouts.etp
        return self.vocab if tensor.split == VOCAB else tensor.width

    def values(self, tensor: Tensor) -> Number:
        """Return how many of the tensor's values are on one GPU."""
        values = self.rows(tensor) * self.width(tensor)
        if tensor.split == GATHERED:
            return values - values / self.sp
        return values / self.sp if tensor.split == SP else values

    def score_rows(self, op: Scores) -> Number:
        """Return the rows of attention's scores on one GPU: one for each query and head."""
        return self.rows(op.query) * op.query.heads / (self.tp if op.query.split == TP else 1)

    def parameters(self, ops: Sequence[Op]) -> Held:
        weights, x = weights_of(ops), self.layouts
        split = weights.over_tp / self.tp
        return Held(
            dense=weights.whole + split + weights.per_word * self.vocab,
            expert=(weights.over_ep + weights.over_ep_and_etp / x.etp) / x.ep
            + weights.over_etp / x.etp,
            split=split,
        )

    def selectively_recomputed(self, by_module: Mapping[str, Number]) -> Number:
        """Return the sum over the modules that each layout runs again. Keys are ops' `module`."""
        masks = ((amount, self.recomputes(module)) for module, amount in by_module.items())
        return sum(amount * mask for amount, mask in masks if mask.any())

    def recomputes(self, module: str) -> Column:
        """Return where selective recomputation runs an op of this `module` again."""
        if module not in self._recomputes:
            named = self._recomputed_modules
            self._recomputes[module] = has_module("recompute_modules", named, *module.split())
        return self._recomputes[module]

    @cached_property
    def _recomputed_modules(self) -> Column:
        x, job, axis = self.layouts, self.job, "recompute_modules"
        all_three, first = encoded(axis, SELECTIVE_MODULES), encoded(axis, SELECTIVE_MODULES[:1])
        usual = np.where(job.stack.has_experts & job.software.grouped_gemm, all_three, first)
        named = np.where(x.recompute_modules == USUAL_MODULES, usual, x.recompute_modules)
        return np.asarray(named * (x.recompute == SELECTIVE))

    def recomputed_shares(self, chunk_layers: Column) -> list[Column]:
        """Return the fully recomputed share of each kind, in chunks of `chunk_layers` layers.

        Megatron recomputes prediction layers only where it recomputes every layer.
        """
        share, kinds = recomputed_share(self.layouts, chunk_layers), self.job.stack.kinds
        has_all = self.layouts.recompute_layers == ALL_LAYERS
        return [share * has_all if kind.is_mtp else share for kind in kinds]

    def within_domain(self, span: Column) -> Column:
        job = self.job
        return within_link_domain(span, job.gpus, job.gpus_per_node, job.domain_gpus)

    @cached_property
    def overlaps_tp(self) -> Column:
        x = self.layouts
        return overlaps_tp(self.job.software.tp_overlap, x, self.within_domain(x.tp))

    @cached_property
    def replicas(self) -> Column:
        """GPUs with the same dense weights: the group that ZeRO shards them over."""
        return np.asarray(self.dp * self.layouts.cp)

    @cached_property
    def expert_replicas(self) -> Column:
        x = self.layouts
        return np.asarray(np.maximum(self.job.gpus // (x.pp * x.ep * x.etp), 1))

    @cached_property
    def group_tokens(self) -> Column:
        """The tokens of one micro-batch on all the GPUs that share out the experts."""
        return np.asarray(self._rows[SEQ] / self.sp * self.layouts.ep * self.layouts.etp)

    @cached_property
    def layer_parameters(self) -> list[Held]:
        """The parameters of one layer of each kind."""
        kinds = self.job.stack.kinds
        return [Held(*(count / x.uses for count in self.parameters(x.ops))) for x in kinds]

    @cached_property
    def end_parameters(self) -> tuple[Number, Number]:
        """The parameters before the layers and after them, with tied weights among the former."""
        stack = self.job.stack
        return self.parameters(stack.first.ops).dense, self.parameters(stack.last.ops).dense

    @cached_property
    def trained(self) -> "Shard":
        """This shard without its frozen parameters, which have no gradient or optimizer state."""
        if not np.any(self.job.lora_rank):
            return self
        trained, kinds = copy.copy(self), self.job.stack.kinds
        trained.layer_parameters = [self.parameters(trained_linears(x.ops)) for x in kinds]
        trained.end_parameters, trained.word_parameters = (0, 0), np.zeros_like(self.vocab)
        return trained

    @cached_property
    def word_parameters(self) -> Column:
        return np.asarray(self.vocab * self.job.stack.output_layer.input.width)
