"""Seconds that a layer's collectives over tp, cp and ep take on one micro-batch."""

from functools import cached_property

import numpy as np

from configurator.blocks.ops import ALL_GATHER, Collective, Number, Scan, Scores
from configurator.cost.constants import Constants
from configurator.cost.kernel_time import KernelTimer
from configurator.cost.network import Group, exposed_seconds
from configurator.cost.passes import Passes
from configurator.cost.shard import Shard
from configurator.layouts.columns import ALLGATHER, DEEPEP, HYBRIDEP


class TrafficTimer:
    def __init__(self, shard: Shard, constants: Constants, kernels: KernelTimer) -> None:
        self._shard, self._job, self._c, self._kernels = shard, shard.job, constants, kernels

    def scan_cp(self, op: Scan) -> Passes:
        """Return the time to trade a share of the tokens for a share of the heads, and back."""
        shard = self._shard
        values = shard.values(op.input) + shard.values(op.output)
        seconds = self._cp_group.all_to_all_seconds(values * self._job.value_bytes)
        return Passes(seconds, seconds)

    @cached_property
    def _cp_group(self) -> Group:
        return Group(self._shard, self._c, self._shard.layouts.cp, self._shard.layouts.tp)

    @cached_property
    def _tp_group(self) -> Group:
        return Group(self._shard, self._c, self._shard.layouts.tp, 1)

    def tp(self, op: Collective) -> Passes:
        shard = self._shard
        whole_bytes = shard.rows(op.tensor) * (op.tensor.width * self._job.value_bytes)
        scatter = self._tp_group.gather_seconds(whole_bytes)
        # Gathered tensors feed GEMMs, so with fp8 they travel as fp8; sums never do.
        gather = scatter * np.where(op.fp8 & (shard.sp > 1), 0.5, 1)
        if op.pattern == ALL_GATHER:
            return Passes(gather, scatter + gather * (op.gathers_again & (shard.sp > 1)))
        return Passes(scatter, gather)

    def exposed_tp(self, traffic: Passes, cover: Passes) -> Passes:
        hidden = self._c.tp_hidden * self._shard.overlaps_tp
        # Going backward, Megatron always overlaps the first GEMM's traffic with its gradient.
        hidden_backward = np.maximum(hidden, self._c.tp_hidden / 2)
        return Passes(
            exposed_seconds(traffic.forward, cover.forward, hidden),
            exposed_seconds(traffic.backward, cover.backward, hidden_backward),
        )

    def shared_heads(self, op: Scores) -> Passes:
        """Return the time to gather the whole QKV output, as ranks must that share a KV head."""
        shard = self._shard
        values = sum(shard.rows(part) * part.width for part in (op.query, op.key, op.value))
        gather = self._tp_group.gather_seconds(values * self._job.value_bytes)
        gather = gather * (op.key.heads < shard.tp)
        return Passes(gather, gather)

    def cp(self, op: Scores, attention: Passes) -> Passes:
        job, shard, c, group = self._job, self._shard, self._c, self._cp_group
        key_bytes = (shard.values(op.key) + shard.values(op.value)) * job.value_bytes
        query_bytes = (shard.values(op.query) + shard.values(op.output)) * job.value_bytes
        exchange = group.all_to_all_seconds(key_bytes + query_bytes)
        # The ring passes keys and values on, and going backward their gradients too. Every step
        # launches its own kernels, and adds its share to the output.
        ring = (shard.cp - 1) * group.send_seconds(key_bytes)
        merging = (shard.cp - 1) * (
            2 * query_bytes / self._kernels.stream_rate + c.chunk_launch_seconds / 4
        )

        def exposed(traffic: Number, cover: Number) -> Number:
            on_ring = exposed_seconds(traffic, cover, c.cp_hidden) + merging
            return np.where(job.software.cp_all_to_all, exchange, on_ring)

        return Passes(exposed(ring, attention.forward), exposed(2 * ring, attention.backward))

    def ep(self, op: Collective) -> Passes:
        """Return the time to send tokens to their experts and back."""
        job, shard, c, x = self._job, self._shard, self._c, self._shard.layouts
        row_bytes = self._kernels.values(op.tensor) * job.value_bytes
        group = Group(shard, c, x.ep, x.etp)
        on_link, on_network = 1 / c.all_to_all_efficiency, 1 / c.all_to_all_network_efficiency
        if np.any(has_library := x.dispatcher >= DEEPEP):
            efficiency = np.where(
                x.dispatcher == HYBRIDEP, c.hybridep_efficiency, c.deepep_efficiency
            )
            to_gpus = self._distinct_share(op, 1 / group.size) / efficiency
            to_nodes = (
                self._distinct_share(op, group.local / group.size) / c.library_network_efficiency
            )
            on_link = np.where(has_library, to_gpus, on_link)
            on_network = np.where(has_library, to_nodes, on_network)
        one_way = group.all_to_all_seconds(row_bytes / x.etp, on_link, on_network)
        one_way = one_way + Group(shard, c, x.etp, 1).gather_seconds(row_bytes)
        if np.any(gathers := x.dispatcher == ALLGATHER):  # every rank gets all tokens, once
            token_bytes = shard.values(op.tensor) / op.tensor.top_k * job.value_bytes
            gathering = Group(shard, c, x.ep * x.etp, 1).gather_seconds(token_bytes * x.ep)
            # It then picks its own rows out of them all, and adds its results into as many.
            picking = c.gathered_passes * token_bytes * x.ep / self._kernels.stream_rate
            one_way = np.where(gathers, gathering + picking, one_way)
        return Passes(2 * one_way, 2 * one_way)

    def _distinct_share(self, op: Collective, experts_share: Number) -> Number:
        """Return the share of routed rows that travel, if a token is sent once per destination.

        A destination holds `experts_share` of the experts. The result is the chance that a token
        goes there at all, over the mean number of its experts that are there.
        """
        job, top_k = self._job, op.tensor.top_k
        groups_there = np.maximum(experts_share * job.expert_groups, 1)
        missed = (1 - experts_share) ** top_k, (1 - job.chosen_groups_share) ** groups_there
        return (1 - np.maximum(*missed)) / (experts_share * top_k)

    def overlapped_ep(self, traffic: Passes, cover: Passes) -> Passes:
        """Return what is left of the experts' traffic, beside another micro-batch's computation.

        Warm-up and cool-down have no second micro-batch. The traffic's kernels take SMs.
        """
        shard, c, x = self._shard, self._c, self._shard.layouts
        paired = x.ep_overlap * np.maximum(1 - x.pp / shard.timed_microbatches, 0)
        left = exposed_seconds(traffic.both, cover.both, c.ep_hidden * paired)
        exposed: Passes = traffic * (left / np.maximum(traffic.both, 1e-30))
        return exposed
