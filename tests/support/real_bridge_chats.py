"""A probe for real_bridge's worker: the batches that Bridge's own loaders make of a job's data."""

from types import SimpleNamespace
from unittest import mock

_KEYS = ("tokens", "labels", "loss_mask", "position_ids", "cu_seqlens_q", "cu_seqlens_q_padded")


def batches(config, request):
    """Return the first `request["samples"]` of training and of validation, as one replica's."""
    import torch
    from megatron.bridge.data import loaders
    from megatron.bridge.data.utils import get_dataset_provider
    from megatron.bridge.training.tokenizers.tokenizer import build_tokenizer

    tokenizer, tensor = build_tokenizer(config.tokenizer), torch.tensor
    config.dataset.num_workers, config.dataset.pin_memory = 0, False
    config.dataset.persistent_workers = False
    state = SimpleNamespace(consumed_train_samples=0, consumed_valid_samples=0)

    def provider(sizes, dataset):
        return get_dataset_provider(dataset)(sizes, dataset, tokenizer=tokenizer)

    alone = {"get_rank": lambda **_: 0, "get_world_size": lambda **_: 1, "broadcast": mock.Mock()}
    with (
        mock.patch.multiple(torch.distributed, **alone),
        mock.patch.object(torch, "tensor", lambda *x, device=None, **more: tensor(*x, **more)),
    ):
        iterators = loaders.build_train_valid_test_data_iterators(config, state, provider, None)

    def samples(iterator):
        found = []
        while len(found) < request["samples"]:
            batch = next(iterator)
            rows = {key: batch[key].tolist() for key in _KEYS if key in batch}
            found += [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
        return found

    return [iterator and samples(iterator) for iterator in iterators]
