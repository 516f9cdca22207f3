"""A rank of many_runs.py whose models get Hugging Face's weights as a Megatron-LM job's do.

They are converted, and read by Megatron's own loader under the fixes that such a job carries.
"""

import contextlib

import many_runs_rank

from configurator.train import feature_fixes, init_fixes, megatron_fixes, rank

_process_group = rank.process_group


def set_weights(trainer):
    from dataclasses import asdict

    import torch
    from megatron.core import dist_checkpointing

    from configurator.train import init_conversion
    from configurator.train.weights import fill, random_source, sharding_metadata

    session, model = trainer.session, trainer.recipe.model
    if torch.distributed.get_rank() == 0:
        init_conversion.FILE_BYTES = 2**16
        init_conversion.convert(session.weights, asdict(model), session.out / "converted", print)
    torch.distributed.barrier()
    init_fixes._vocab = lambda: model.vocab
    fill(trainer.chunks, random_source(model, 0, trainer.device))
    (chunk,) = trainer.chunks
    wanted = {"model": chunk.sharded_state_dict(metadata=sharding_metadata())}
    chunk.load_state_dict(dist_checkpointing.load(wanted, str(session.out / "converted"))["model"])


@contextlib.contextmanager
def process_group(recipe):
    with _process_group(recipe):
        from megatron.core import tensor_parallel

        from configurator.train.loop import Trainer

        def set_defaults_and_weights(trainer):
            for weight in trainer.chunks[0].parameters():
                tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(weight)
            set_weights(trainer)

        feature_fixes.install(megatron_fixes, init_fixes)
        Trainer._set_weights = set_defaults_and_weights
        yield


if __name__ == "__main__":
    rank.process_group = process_group
    many_runs_rank.main()
