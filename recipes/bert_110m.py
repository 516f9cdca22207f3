"""BERT base, under a name of its own."""

from configurator.recipes import bert
from configurator.recipes.hardware import DEFAULT_GPU
from configurator.recipes.schema import Recipe


def pretrain_recipe(
    *, num_nodes: int = 1, num_gpus_per_node: int = 8, gpu: str = DEFAULT_GPU
) -> Recipe:
    """Return the `bert_110m` preset of `bert.pretrain_recipe`."""
    return bert.pretrain_recipe(
        "bert_110m", num_nodes=num_nodes, num_gpus_per_node=num_gpus_per_node, gpu=gpu
    )
