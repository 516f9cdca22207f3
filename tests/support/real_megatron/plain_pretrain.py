"""Stands in for pretrain_gpt.py, which the wheels lack: Megatron's own loop, on made-up tokens."""

import torch
from megatron.core.enums import ModelType
from megatron.training import argument_utils, get_args, global_vars, pretrain, training
from megatron.training.arguments import parse_and_validate_args


class Tokens(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        generator = torch.Generator().manual_seed(int(number))
        return torch.randint(100, [get_args().seq_length + 1], generator=generator)


def datasets(counts, **_):
    return [Tokens(count) for count in counts]


def mean_loss(losses):
    count = torch.tensor(losses.numel(), dtype=torch.int)
    return losses.sum(), count, {"lm loss": torch.stack([losses.detach().sum(), count])}


def forward_step(batches, model):
    tokens = next(batches)
    positions = torch.arange(tokens.shape[1] - 1).expand(len(tokens), -1)
    return model(tokens[:, :-1], positions, None, labels=tokens[:, 1:]), mean_loss


if __name__ == "__main__":
    args = parse_and_validate_args()
    data = getattr(argument_utils, "gpt_data_config_from_args", None)  # from 0.21 on
    config = argument_utils.pretrain_cfg_container_from_args(
        args,
        argument_utils.gpt_config_from_args(args),
        **({"data_cfg": data(args)} if data else {}),
    )
    global_vars.set_run_config(config)
    if not data:  # from 0.21 on, `pretrain` does this
        global_vars.initialize_runtime_services(args, training=True)
    training.warmup_training_kernels = lambda *_, **__: None  # it needs a GPU
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
