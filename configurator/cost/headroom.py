"""Memory allowances beyond the counted tensors: the expected overhead, and the safety margin.

Each allowance is a share of something counted. scripts/headroom.py derives them from published
runs, as docs/cost-model.md explains.
"""

from typing import NamedTuple

import numpy as np

from configurator.blocks.ops import Number
from configurator.cost.job import GIB
from configurator.cost.shard import Shard


class Exposure(NamedTuple):
    """Bytes that the allowances are shares of."""

    base: Number  # 1 on a GPU, for an allowance that is a number of bytes
    transient: Number  # all that comes and goes within a step
    # The largest short-lived tensors, whose freed blocks get split unless segments can expand.
    temporary: Number
    streams: Number = 0  # `transient` again, where two streams cannot use each other's freed blocks
    routing: Number = 0  # one standard deviation of a GPU's routed activations


# A job without room for EXPECTED does not fit. One without room for WITH_HEADROOM is tight.
EXPECTED = Exposure(base=0, transient=0.02, temporary=0.2, streams=0, routing=3)
WITH_HEADROOM = Exposure(base=2 * GIB, transient=0.05, temporary=0.9, streams=0.25, routing=3.5)
# The most that the readings show: of a GPU's tokens over their mean, and of `Exposure.routing` over
# the GPU's memory. No job is refused for more than was ever seen.
MAX_TOKEN_SPREAD, MAX_ROUTING_SHARE = 1, 0.05


def allowed_bytes(shares: Exposure, exposure: Exposure) -> Number:
    return sum(share * size for share, size in zip(shares, exposure, strict=True) if share)


def expected_bytes(exposure: Exposure, memory_bytes: Number, shares: Exposure = EXPECTED) -> Number:
    """Return the allowances that count towards a job's total."""
    routing = np.minimum(exposure.routing, MAX_ROUTING_SHARE * memory_bytes)
    return allowed_bytes(shares, exposure._replace(routing=routing))


def routing_bytes(shard: Shard, in_flight: Number, layers: Number, one_layer: Number) -> Number:
    """Return the standard deviation of a GPU's routed activations under a learned router.

    Early in training a layer sends nearly all tokens, of all micro-batches, to the same `top_k`
    experts. Each of those is on a given GPU with chance 1 / ep, and layers choose independently.
    The `layers` keep `in_flight` bytes together, and a backward pass adds `one_layer`.
    """
    job, exchange = shard.job, shard.job.stack.to_experts
    top_k = exchange.tensor.top_k if exchange else np.inf
    spread = np.minimum(np.sqrt((shard.layouts.ep - 1) / top_k), MAX_TOKEN_SPREAD)
    spread = spread * np.logical_not(job.balanced_routing)
    return spread * np.sqrt(in_flight**2 / np.maximum(layers, 1) + one_layer**2)
