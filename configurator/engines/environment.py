"""The environment variables that Megatron needs, under any of its engines."""

from typing import Any

from configurator.layouts.columns import Layouts
from configurator.layouts.dispatchers import hybridep_domain_ranks
from configurator.layouts.rules import Rule
from configurator.layouts.software import overlaps_tp_of
from configurator.recipes.kernels import (
    ALLOCATOR_VARIABLES,
    EXPANDABLE_SEGMENTS,
    allocator_settings,
    kernels_of,
)
from configurator.recipes.layout import LIBRARIES
from configurator.recipes.schema import Recipe

CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_GRAPH_REGISTER = "NCCL_GRAPH_REGISTER"
_OFFLOAD_V1 = "NVTE_CPU_OFFLOAD_V1"
_DISPATCHER_SMS = "20"  # DeepEP's default share of a GPU's multiprocessors


def _needs_one_connection(recipe: Recipe, x: Layouts) -> Any:
    """Return where CUDA_DEVICE_MAX_CONNECTIONS must be 1.

    Before Blackwell, tp and cp overlap only if kernels start in the order of their launch.
    """
    gpu = recipe.cluster.gpu
    needs_more = (x.zero > 1) | (x.ep_overlap > 0)
    return ((x.tp > 1) | (x.cp > 1)) & ~needs_more & (not (gpu.is_blackwell or gpu.is_cpu))


ENVIRONMENT_RULES = (
    Rule(
        "one_connection",
        ("tp", "cp", "zero", "ep_overlap"),
        lambda r, x: ~_needs_one_connection(r, x) | (r.launch.env.get(CONNECTIONS, "1") == "1"),
        f"tp={{tp}} with cp={{cp}} needs env.{CONNECTIONS}=1 on this GPU",
    ),
    Rule(
        "fsdp_connections",
        ("zero",),
        lambda r, x: (x.zero < 2) | (r.launch.env.get(CONNECTIONS) != "1"),
        f"zero={{zero}} cannot run with env.{CONNECTIONS}=1",
    ),
    Rule(
        "graphs_registration",
        ("cuda_graphs",),
        lambda r, x: (
            r.launch.env.get(_GRAPH_REGISTER, "0") == "0"
            or (x.cuda_graphs == 0) | (not kernels_of(r).expandable_segments)
        ),
        f"cuda_graphs=true with expandable segments needs env.{_GRAPH_REGISTER}=0",
    ),
    Rule(
        "offload_version",
        ("activation_offload",),
        lambda r, x: r.launch.env.get(_OFFLOAD_V1, "1") == "1" or x.activation_offload >= 0,
        f"modules in activation_offload need env.{_OFFLOAD_V1}=1",
    ),
)


def _connections(recipe: Recipe) -> str | None:
    if recipe.layout.ep_overlap and not recipe.cluster.gpu.is_cpu:
        return "32"  # the most; with 1, the exchange would queue behind the other micro-batch
    if _needs_one_connection(recipe, Layouts.of([recipe.layout]))[0]:
        return "1"
    # CUDA's default; FSDP refuses the 1 that many shells export.
    return "8" if recipe.layout.zero > 1 else None


def _dispatcher_variables(recipe: Recipe) -> dict[str, str]:
    """Return what NVIDIA's recipes set for DeepEP and HybridEP."""
    cluster, layout = recipe.cluster, recipe.layout
    env = {}
    if layout.ep_overlap and layout.dispatcher in LIBRARIES:  # the norms leave room for its kernels
        env = {f"NVTE_{x}_LAYERNORM_SM_MARGIN": _DISPATCHER_SMS for x in ("FWD", "BWD")}
    if layout.dispatcher == "hybridep":
        env |= {
            "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN": str(hybridep_domain_ranks(cluster, layout)),
            "NVLINK_DOMAIN_SIZE": str(cluster.link_domain_gpus),
            "USE_MNNVL": "1" if cluster.gpu.rack_gpus else "0",
        }
    return env


def environment(recipe: Recipe) -> dict[str, str]:
    layout = recipe.layout
    expands = kernels_of(recipe).expandable_segments and allocator_settings(recipe) is None
    lacks_multicast = not recipe.cluster.gpu.link_is_switched and overlaps_tp_of(recipe)
    wanted = {
        CONNECTIONS: _connections(recipe),
        ALLOCATOR_VARIABLES[0]: EXPANDABLE_SEGMENTS if expands else None,
        # Graphs need it beside expandable segments, which a site's own shell may turn on too.
        _GRAPH_REGISTER: "0" if layout.cuda_graphs else None,
        _OFFLOAD_V1: "1" if isinstance(layout.activation_offload, tuple) else None,
        "UB_SKIPMC": "1" if lacks_multicast else None,
    }
    env = {name: value for name, value in wanted.items() if value}
    return env | _dispatcher_variables(recipe) | recipe.launch.env
