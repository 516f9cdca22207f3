"""Bytes that Megatron's modules keep for the backward pass: real_saved_bytes.py OUT.json RECIPE...

Writes, for each recipe, the bytes that each layer keeps, and then each prediction layer. The
modules decide what is kept between kernels. A kernel that is fused on a GPU runs as many small ones
on a CPU, so `fuse_kernels` states what it keeps instead, from its source.
"""

import functools
import json
import sys
from pathlib import Path

from configurator.files.recipe_file import read_recipe
from configurator.train import rank, supervisor

kept = {}  # tensors by the address of their storage, which holding them keeps from being reused


def keep(*tensors):
    for tensor in tensors:
        kept[tensor.untyped_storage().data_ptr()] = tensor
    return tensors[0]


def fuse(owner, name, what_it_keeps):
    """Make a function keep only what `what_it_keeps(output, *tensor_arguments)` returns."""
    import torch

    function = getattr(owner, name)

    @functools.wraps(function)
    def kernel(*arguments, **options):
        before = dict(kept)
        with torch.no_grad():
            result = function(*arguments, **options)
        kept.clear()
        kept.update(before)
        is_pair = isinstance(result, tuple)
        output = (result[0] if is_pair else result).detach().requires_grad_().contiguous().clone()
        given = [x for x in (*arguments, *options.values()) if isinstance(x, torch.Tensor)]
        keep(*what_it_keeps(output, *given))
        return (output, *result[1:]) if is_pair else output

    setattr(owner, name, kernel)


def fuse_kernels():
    import torch
    from megatron.core.ssm.gated_delta_net import GatedDeltaNet
    from megatron.core.transformer.attention import Attention

    from configurator.train import attention, mamba, recurrent_kernels
    from configurator.train.without_transformer_engine import Norm

    # Transformer Engine's and mamba-ssm's norms keep their input.
    fuse(Norm, "forward", lambda y, x: [x.contiguous()])
    fuse(mamba._GroupNorm, "forward", lambda y, x: [x])

    def kept_by_attention(y, q, k, v, *_):
        """Its inputs, copied unless k and v lie alike; its output; a sum for each row of scores."""
        inputs = [x if k.stride() == v.stride() else x.contiguous() for x in (q, k, v)]
        return [*inputs, y, torch.empty(q.shape[:3])]

    fuse(attention.TorchAttention, "forward", kept_by_attention)
    # mamba-ssm's scan keeps its input, and its output from before the gate.
    fuse(recurrent_kernels, "mamba_split_conv1d_scan_combined", lambda y, x, *_: [x, y.clone()])
    # Those of flash-linear-attention. The rule also keeps a triangular matrix for each chunk.
    fuse(recurrent_kernels, "causal_conv1d", lambda y, x, *_: [x])
    fuse(recurrent_kernels, "l2norm", lambda y, x: [y])
    fuse(
        recurrent_kernels,
        "chunk_gated_delta_rule",
        lambda y, *inputs: [*inputs, y.new_empty(*y.shape[:3], recurrent_kernels.DELTA_CHUNK)],
    )
    # Megatron compiles the two gates. The norm before the second is a kernel of its own.
    fuse(Attention, "_apply_output_gate", lambda y, x, gate: [x, gate])
    fuse(GatedDeltaNet, "_apply_gated_norm", lambda y, x, gate: [x, x.clone(), gate])


def saved_by_layer(recipe):
    import rank_setups
    import torch

    from configurator.train import weights
    from configurator.train.models import build_chunks
    from configurator.train.transformer_config import transformer_config

    rank_setups.forget_balance_losses()
    config = transformer_config(recipe, with_engine=False)
    config.bias_activation_fusion = recipe.model.gated  # Megatron's own, which GPUs run too
    (chunk,) = build_chunks(recipe, config, with_engine=False)
    weights.fill([chunk], weights.random_source(recipe.model, 1, torch.device("cpu")))
    chunk.bfloat16()
    of_weights = {x.untyped_storage().data_ptr() for x in chunk.parameters()}
    found = []

    def count(*_):
        tensors = (x for address, x in kept.items() if address not in of_weights)
        found.append(sum(x.untyped_storage().nbytes() for x in tensors))

    for layer in (*chunk.decoder.layers, *(chunk.mtp.layers if recipe.model.mtp_layers else ())):
        layer.register_forward_pre_hook(lambda *_: kept.clear())
        layer.register_forward_hook(count)
    ids = torch.randint(recipe.model.vocab, (recipe.layout.mbs, recipe.training.seq))
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        chunk(ids, torch.arange(ids.shape[1]).expand_as(ids), None, labels=ids)
    return found


def main():
    out, *files = map(Path, sys.argv[1:])
    recipes = list(map(read_recipe, files))
    with supervisor.as_rank(), rank.process_group(recipes[0]):
        from megatron.core import parallel_state, tensor_parallel

        parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        fuse_kernels()
        out.write_text(json.dumps(list(map(saved_by_layer, recipes))))


if __name__ == "__main__":
    main()
