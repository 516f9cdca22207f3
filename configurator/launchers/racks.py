"""How many consecutive nodes must share a rack, where NVLink reaches beyond a node."""

from configurator.layouts.software import within_link_domain
from configurator.recipes.schema import Recipe


def _local_groups(recipe: Recipe) -> dict[str, int]:
    """Return the rank span of each group that was costed within a rack, busiest first."""
    cluster, layout = recipe.cluster, recipe.layout
    spans = {
        "tp": layout.tp,
        "etp": layout.etp,
        "ep": layout.etp * layout.ep,
        "cp": layout.tp * layout.cp,
        "dp": cluster.gpus // layout.pp,
        "pp": cluster.gpus,
    }
    return {
        axis: span
        for axis, span in spans.items()
        if getattr(layout, axis) > 1
        and within_link_domain(span, cluster.gpus, cluster.gpus_per_node, cluster.link_domain_gpus)
    }


def split_groups(recipe: Recipe, segment_nodes: int) -> list[str]:
    """Return the axes that were costed within a rack, but that such segments would cut."""
    gpus = segment_nodes * recipe.cluster.gpus_per_node
    if gpus >= recipe.cluster.gpus:
        return []
    return [axis for axis, span in _local_groups(recipe).items() if gpus % span]


def segment_nodes(recipe: Recipe) -> int | None:
    """Return how many consecutive nodes should share a rack, or None if racks do not matter.

    Slurm takes only a divisor of the job's nodes. Of those that cut no group, or only the least
    busy ones, this is the largest: the cost model also counts on full racks for wider groups.
    """
    cluster = recipe.cluster
    most = min(cluster.link_domain_gpus // cluster.gpus_per_node, cluster.nodes)
    if most < 2:
        return None
    axes = _local_groups(recipe)

    def merit(nodes: int) -> tuple[list[bool], int]:
        cut = split_groups(recipe, nodes)
        return [axis not in cut for axis in axes], nodes

    return max((nodes for nodes in range(1, most + 1) if cluster.nodes % nodes == 0), key=merit)


def split_warnings(recipe: Recipe, nodes: int) -> list[str]:
    if not (cut := split_groups(recipe, nodes)):
        return []
    best = segment_nodes(recipe) or nodes
    way_out = f"--segment={best} prevents it."
    if split_groups(recipe, best):
        way_out = f"No even split of {recipe.cluster.nodes} nodes prevents it for all groups."
    return [f"Groups of {' and '.join(cut)} may straddle racks, and run slower. {way_out}"]


def placement_warnings(recipe: Recipe, advice: str) -> list[str]:
    """Return warnings for a launcher that cannot ask for racks. `advice` may hold {nodes}."""
    nodes = segment_nodes(recipe)
    if nodes is None:
        return []
    warnings = split_warnings(recipe, nodes)
    if nodes > 1:
        which = "all" if nodes == recipe.cluster.nodes else "each"
        plan = f"The plan counts on one rack for {which} {nodes} nodes, in the order of NODE_RANK."
        if recipe.layout.dispatcher == "hybridep":
            plan += " dispatcher=hybridep cannot start otherwise."
        warnings.insert(0, f"{plan} {advice.format(nodes=nodes)}")
    return warnings
