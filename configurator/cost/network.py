"""Time of collectives, over the links that each group really crosses.

Megatron numbers ranks tp first, then cp, dp and pp; for experts etp, then ep, their dp and pp. So
a group is `size` ranks that lie `stride` apart.
"""

from functools import cached_property

import numpy as np

from configurator.blocks.ops import Number
from configurator.cost.constants import Constants
from configurator.cost.shard import Shard
from configurator.layouts.columns import Column


def exposed_seconds(traffic: Number, cover: Number, hidden_share: Number) -> Number:
    """Return what is left of traffic that overlaps with `cover` seconds of computation."""
    return traffic - hidden_share * np.minimum(traffic, cover)


class Group:
    """A process group of `size` ranks, `stride` apart, and the time of its collectives."""

    def __init__(self, shard: Shard, constants: Constants, size: Column, stride: Number) -> None:
        job = shard.job
        self.size, self.constants = size, constants
        self.crosses = ~shard.within_domain(size * stride) & (size > 1)
        # Members that share a link domain, in the group that is worst off.
        most = np.maximum(job.domain_gpus // stride, 1)
        whole_domains = job.domain_gpus > job.gpus_per_node  # a rack is handed out in even blocks
        together = np.where(whole_domains, np.minimum(most, size / 2), np.gcd(size, most))
        self.local = np.where(self.crosses, together, size)
        # Without a switch, each peer has a link of its own, and a small group leaves some idle.
        peers = np.clip((self.local - 1) / np.maximum(job.gpus_per_node - 1, 1), 1 / 7, 1)
        self.link_rate = job.link_bytes_per_second * constants.link_efficiency
        if not np.all(job.link_is_switched):
            self.link_rate = self.link_rate * np.where(job.link_is_switched, 1, peers)
        self.network_rate = job.network_bytes_per_second * constants.network_efficiency

    @cached_property
    def _latency(self) -> Number:
        c = self.constants
        on_link = c.link_latency_seconds * (np.log2(self.local) + (self.size > 1))
        return on_link + c.network_latency_seconds * np.sqrt(self.size / self.local - 1)

    def gather_seconds(self, whole_bytes: Number) -> Number:
        """Return the time of an all-gather or a reduce-scatter; an all-reduce is both.

        Across nodes NCCL runs one ring for each local member, each through its own adapter.
        """
        across = np.minimum(self.link_rate, self.local * self.network_rate)
        rate = np.where(self.crosses, across, self.link_rate)
        return whole_bytes * (1 - 1 / self.size) / rate + self._latency

    def all_to_all_seconds(
        self, sent_bytes: Number, link_factor: Number = 1, network_factor: Number = 1
    ) -> Number:
        """Return the time of an all-to-all. The factors lengthen its two parts."""
        on_link = (self.local - 1) * link_factor / self.link_rate
        on_network = (self.size - self.local) * network_factor / self.network_rate
        return sent_bytes / self.size * np.maximum(on_link, on_network) + self._latency

    def send_seconds(self, sent_bytes: Number) -> Number:
        """Return the time for every member to send to the next, which the slowest pair sets."""
        c = self.constants
        on_link = sent_bytes / self.link_rate + c.link_latency_seconds
        on_network = sent_bytes / self.network_rate + c.network_latency_seconds
        return np.where(self.crosses, on_network, on_link) * (self.size > 1)
