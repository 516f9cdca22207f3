"""The limits of the DeepEP and HybridEP libraries on GPUs, group sizes and tokens.

The limits are the assertions of DeepEP 1.2.1 and of its hybrid-ep branch. Both exchange tokens
among the ep x etp consecutive ranks of an expert group.
"""

from typing import Any

import numpy as np

from configurator.layouts.columns import Column, Layouts
from configurator.layouts.software import within_link_domain
from configurator.recipes.schema import Cluster, Gpu, Layout, Recipe

_DEEPEP_NODE_GPUS = 8  # it takes every 8 ranks for a node
_DEEPEP_RANKS_IN_NODE = (2, 4, 8)
_DEEPEP_RANKS_ACROSS_NODES = (16, 32, 64, 128, 144, 160)
_DEEPEP_WIDTH_LIMIT = 8192  # a token and its header pass through 16 KiB of shared memory
_DEEPEP_MAX_TOP_K, _DEEPEP_MAX_LOCAL_EXPERTS = 32, 128
_HYBRIDEP_MAX_TOKENS = 21504  # between nodes: each takes 3 of the 65,536 places of a queue


def usable_libraries(gpu: Gpu) -> tuple[str, ...]:
    """Return the libraries that run on a GPU. AMD has a port of DeepEP."""
    is_recent = gpu.generation == "hopper" or gpu.is_blackwell
    has_nvlink = gpu.link == "nvlink"
    in_nodes = has_nvlink and not gpu.rack_gpus and (is_recent or gpu.generation == "ampere")
    usable = {"deepep": in_nodes or gpu.link == "xgmi", "hybridep": has_nvlink and is_recent}
    return tuple(name for name, is_usable in usable.items() if is_usable)


def _token_width(r: Recipe) -> int:
    return r.model.expert_latent or r.model.hidden


def _is_linked(cluster: Cluster, ranks: Any) -> Column:
    return within_link_domain(ranks, cluster.gpus, cluster.gpus_per_node, cluster.link_domain_gpus)


def deepep_takes_ranks(r: Recipe, x: Layouts) -> Any:
    cluster, ranks = r.cluster, x.ep * x.etp
    crosses = cluster.gpus_per_node % _DEEPEP_NODE_GPUS == 0 and cluster.gpu.generation != "ampere"
    in_node = np.isin(ranks, _DEEPEP_RANKS_IN_NODE) & _is_linked(cluster, ranks)
    return in_node | (np.isin(ranks, _DEEPEP_RANKS_ACROSS_NODES) & crosses)


def deepep_takes_tokens(r: Recipe, x: Layouts) -> Any:
    width, multiple = _token_width(r), np.where(x.ep * x.etp > _DEEPEP_NODE_GPUS, 256, 16)
    return (
        (width % multiple == 0)
        & (width < _DEEPEP_WIDTH_LIMIT)
        & (r.model.top_k * x.etp <= _DEEPEP_MAX_TOP_K)
        & (r.model.experts <= _DEEPEP_MAX_LOCAL_EXPERTS * x.ep)
    )


def hybridep_domain_ranks(cluster: Cluster, x: Layouts | Layout) -> Column:
    """Return how many ranks of an expert group share an NVLink domain."""
    ranks = x.ep * x.etp
    return np.where(_is_linked(cluster, ranks), ranks, cluster.gpus_per_node)


def hybridep_takes_ranks(r: Recipe, x: Layouts) -> Any:
    cluster, ranks = r.cluster, x.ep * x.etp
    fills_nodes = (ranks % cluster.gpus_per_node == 0) & (not cluster.gpu.rack_gpus)
    return (ranks > 1) & (_is_linked(cluster, ranks) | fills_nodes)


def hybridep_takes_batch(r: Recipe, x: Layouts) -> Any:
    tokens = r.training.seq * x.mbs // (x.tp * x.cp)
    return _is_linked(r.cluster, x.ep * x.etp) | (tokens <= _HYBRIDEP_MAX_TOKENS)


def hybridep_takes_tokens(r: Recipe, x: Layouts) -> Any:
    in_domain = r.model.experts // x.ep * hybridep_domain_ranks(r.cluster, x)
    return (in_domain % 4 == 0) & (_token_width(r) % 16 == 0)
