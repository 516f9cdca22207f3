"""Under torchrun: the copied example of each job in turn, in one process group."""

import importlib
import json
import os
import sys
from pathlib import Path

import torch
import yaml


def users_deepspeed_script(folder):
    """The least that a user would write: all comes from ds_config.json."""
    import deepspeed

    model, rates = torch.nn.Linear(4, 4), []
    engine, optimizer, _, _ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=str(folder / "ds_config.json")
    )
    while engine.global_steps < json.loads((folder / "training.json").read_text())["steps"]:
        if engine.is_gradient_accumulation_boundary():
            rates.append(optimizer.param_groups[0]["lr"])
        engine.backward(engine(torch.ones(4)).sum())
        engine.step()
    if engine.global_rank == 0:
        (folder / "metrics.jsonl").write_text("".join(json.dumps({"lr": x}) + "\n" for x in rates))


def let_deepspeed_strategy_onto_cpus():
    """Lightning refuses anything but CUDA, though DeepSpeed does not."""
    import deepspeed
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    DeepSpeedStrategy.setup_environment = DDPStrategy.setup_environment
    sys.modules[DeepSpeedStrategy.__module__]._validate_device_index_selection = lambda _: None
    DeepSpeedStrategy.root_device = torch.device("cpu", 0)  # it passes the index on


def main(engine, starts):
    sys.path.insert(0, starts[0][0])
    sys.modules["configurator"] = None  # the examples must do without
    example = importlib.import_module(f"train_{engine}")
    for name, *words in starts:
        os.environ["JOB_DIR"], folder = name, Path(name)
        print("Starting", name, *words, flush=True)
        if engine == "lightning":
            config = folder / "trainer.yaml"
            if yaml.safe_load(config.read_text())["trainer"]["accelerator"] == "cuda":
                let_deepspeed_strategy_onto_cpus()
                words.append("--trainer.accelerator=cpu")
            sys.argv[1:] = ["fit", "--config", str(config), *words]
            example.main()
        elif (folder / "train_deepspeed.py").exists():
            sys.argv[1:] = ["--deepspeed_config", str(folder / "ds_config.json"), *words]
            example.train(example.parse_arguments())
        else:
            users_deepspeed_script(folder)
        torch.distributed.barrier()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
