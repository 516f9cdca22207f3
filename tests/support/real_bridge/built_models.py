"""Build the model of a validated provider, as Bridge's training does. Only for worker.py."""

import contextlib
import copy
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from megatron.bridge.models.model_provider import _create_model
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection

from tests.support.real_bridge.same_weights import copy_weights
from tests.support.real_megatron import stand_ins

# What changes no weight, and needs a GPU to be built.
_WITHOUT_KERNELS = {
    "use_cpu_initialization": True,
    "perform_initialization": False,
    "gradient_accumulation_fusion": False,
    "moe_permute_fusion": False,
    "apply_rope_fusion": False,
    "dsa_kernel_backend": "none",
    "fp8": None,
    "fp8_param": False,
}


@contextlib.contextmanager
def built_chunks(provider, gpus, rank, **changes):
    provider = copy.copy(provider)
    vars(provider).update(_WITHOUT_KERNELS | changes)
    grid = SimpleNamespace(
        **vars(provider),
        world_size=gpus,
        num_distributed_optimizer_instances=1,
        use_tp_pp_dp_mapping=False,
    )
    parallel_state.destroy_model_parallel()
    with stand_ins.process_groups(grid, rank):
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        provider._pg_collection = ProcessGroupCollection.use_mpu_process_groups()
        yield _create_model(provider, None, provider._pg_collection)


def on_each_stage(provider, gpus, function):
    """Return function(chunks) for the first rank of each pipeline stage, on the meta device."""
    meta, results = torch.device("meta"), []
    for rank in range(0, gpus, gpus // provider.pipeline_model_parallel_size):
        with (
            mock.patch.object(torch.cuda, "current_device", lambda: meta),
            mock.patch.object(torch.distributed, "all_reduce"),  # of tied embeddings
            meta,
            built_chunks(provider, gpus, rank) as chunks,
        ):
            results.append(function(chunks))
    return results


def stage_parameters(provider, gpus):
    def count(chunks):
        return sum(x.numel() for chunk in chunks for x in chunk.parameters())

    return on_each_stage(provider, gpus, count)


def logit_error(provider, config):
    """Return how far the logits are from transformers', with its weights, as a share of theirs."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**config)
    theirs = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    tokens = torch.randint(config.vocab_size, (1, provider.seq_length))
    positions = torch.arange(provider.seq_length)[None]
    in_fp32 = {"params_dtype": torch.float32, "bf16": False}
    in_fp32["dsa_indexer_weights_proj_output_dtype"] = "fp32"  # in bf16, other keys are chosen
    with torch.no_grad(), built_chunks(provider, 1, 0, **in_fp32) as (ours,):
        for weight in theirs.parameters():
            if weight.ndim == 1:  # so that no two norms are alike
                weight += torch.randn_like(weight) / 4
        copy_weights(theirs, ours.eval())
        expected = theirs.eval()(tokens).logits
        logits = ours(tokens, positions, None)[..., : config.vocab_size]
    return ((logits - expected).abs().max() / expected.abs().max()).item()
