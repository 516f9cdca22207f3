"""The flags that occur together in each of Megatron's start-up checks, read from its source."""

import ast
import re
from typing import NamedTuple

from configurator.megatron.known_flags import known_flags
from tests.support.real_megatron.client import megatron_tree

SOURCES = (
    *("training/arguments.py", "training/argument_utils.py", "training/determinism.py"),
    *("training/config/*.py", "core/model_parallel_config.py"),
    *("core/transformer/transformer_config.py", "core/optimizer/optimizer_config.py"),
    "core/distributed/distributed_data_parallel_config.py",
)
# The fields of the config classes that are named otherwise than their argument.
ARGUMENTS = {
    "num_moe_experts": "num_experts",
    "fp8_param": "fp8_param_gather",
    "fp4_param": "fp4_param_gather",
    "gated_linear_unit": "swiglu",
    "activation_func": "squared_relu",
    "bias_activation_fusion": "bias_swiglu_fusion",
    "cpu_offloading": "cpu_offloading_num_layers",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "virtual_pipeline_model_parallel_size": "num_virtual_stages_per_pipeline_rank",
    "num_buckets": "ddp_num_buckets",
    "bucket_size": "ddp_bucket_size",
    "load_optim": "no_load_optim",
    "use_dist_ckpt": "ckpt_format",
}


class Check(NamedTuple):
    flags: tuple[str, ...]  # those that it reads, also in the conditions around it
    words: tuple[str, ...]  # the strings and members of enums that it compares them with


def _conditions(node, around=()):
    """Yield, for each assert and raise, the expressions that decide whether it fails."""
    if isinstance(node, ast.Assert):
        yield (*around, node.test)
    elif isinstance(node, ast.Raise):
        yield around
    inside = (*around, node.test) if isinstance(node, ast.If) else around
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _conditions(child, inside)


def checks_of(release):
    """Return the distinct checks of a release that read at least one of its flags."""
    flags = {}
    for known in known_flags(release).values():
        flags.setdefault(known.dest, set()).add(known.flag)
    root, found = megatron_tree(release) / "megatron", set()
    for path in (path for pattern in SOURCES for path in root.glob(pattern)):
        for conditions in _conditions(ast.parse(path.read_text())):
            nodes = [node for condition in conditions for node in ast.walk(condition)]
            words = {x.attr for x in nodes if isinstance(x, ast.Attribute)}
            words |= {str(x.value) for x in nodes if isinstance(x, ast.Constant)}
            read = {x for word in words for x in flags.get(ARGUMENTS.get(word, word), ())}
            values = {word for word in words if re.fullmatch(r"[\w+-]+", word)} - flags.keys()
            if read:
                found.add(Check(tuple(sorted(read)), tuple(sorted(values))))
    return sorted(found)
