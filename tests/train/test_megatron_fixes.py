"""The fixes that a job of Megatron-LM or Bridge carries, on the installed megatron-core."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from configurator.megatron.releases import at_least
from configurator.recipes.schema import MEGATRON_RELEASES
from tests.support.megatron_wheels import python_path
from tests.support.processes import ENV, LATE_STOP
from tests.support.warm_python import warm_python
from tests.train.test_data import write_indexed

pytestmark = pytest.mark.slow


@pytest.fixture
def run_in_job(configure):
    """Runs Python as the job's launch.sh would; `fixed=False` leaves the fixes out."""
    assert configure("model=llama_tiny engine=megatron-lm gpu=cpu gpus=1 out=job").code == 0

    def run(program, *, fixed=True, own_path="", python=sys.executable):
        Path("program.py").write_text(program)
        path = os.pathsep.join(filter(None, ["job/megatron_fixes" if fixed else "", own_path]))
        return subprocess.run(
            [python, "program.py"],
            env=ENV | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
            start_new_session=True,
            timeout=120,
        )

    return run


STOP_AFTER_A_SAVE = """
import os, signal, time
if __name__ == "__main__":
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    signal.signal(signal.SIGTERM, lambda *_: print("asked to stop"))
    results = filesystem_async._get_write_results_queue()
    os.killpg(0, signal.SIGTERM)
    time.sleep(1)
    results.put("saved")
    print(results.get())
"""


def test_the_manager_of_saves_outlives_a_stop_of_the_process_group(run_in_job):
    assert run_in_job(STOP_AFTER_A_SAVE).stdout == "asked to stop\nsaved\n"
    assert run_in_job(STOP_AFTER_A_SAVE, fixed=False).stdout == "asked to stop\n"


def test_the_manager_of_saves_does_not_outlive_its_rank(run_in_job):
    killed = STOP_AFTER_A_SAVE.replace("os.killpg(0, signal.SIGTERM)", "os.abort()")
    assert run_in_job(killed).returncode < 0  # it returns only once nothing holds its output


def test_a_stop_does_not_kill_a_rank_that_is_exiting(run_in_job):
    rank = "import signal; signal.signal(signal.SIGTERM, lambda *_: None)" + LATE_STOP
    assert run_in_job(rank).returncode == 0
    assert run_in_job(rank, fixed=False).returncode == -signal.SIGTERM
    assert run_in_job(LATE_STOP).returncode == -signal.SIGTERM  # it never caught the signal


FAIL_WITH_LOADERS = """
import signal
from torch.utils.data import DataLoader
ignore_stops = lambda _: signal.signal(signal.SIGTERM, lambda *_: None)  # as Megatron's do
batches = iter(DataLoader(range(99), num_workers=2, worker_init_fn=ignore_stops))
next(batches), next(batches)
raise MemoryError
"""


def test_a_rank_that_fails_exits_though_its_loaders_ignore_stops(run_in_job):
    done = run_in_job(FAIL_WITH_LOADERS)
    assert done.returncode == 1 and done.stderr.endswith("MemoryError\n")


WITH_OPTIMIZER = """
import os
from pathlib import Path
from configurator.files.recipe_file import read_recipe
from configurator.train import rank, supervisor
from configurator.train.session import Options, session_of

port = str(supervisor.free_port())
os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
recipe = read_recipe(Path("sharded"))
with rank.process_group(recipe):
    from configurator.train import checkpoints, loop
    trainer = loop.Trainer(session_of(recipe, Options(out=Path("run"))))
    checkpoints._make_state(trainer.optimizer, 1)
    (optimizer,) = trainer.optimizer.chained_optimizers
"""
LOAD_SHIFTED = """
    weights = [x for buffer in optimizer.buffers for x in buffer.param_index_map]
    type(optimizer)._set_main_param_and_optimizer_states = lambda *_: None
    for shift in (0, 128):
        state = [{"param": x.detach().float().roll(shift)} for x in weights]
        optimizer.load_parameter_state_from_fully_reshardable(dict(enumerate(state)))
        print("loaded", shift)
"""


def test_shifted_master_weights_are_refused_with_the_way_to_repair_them(configure, run_in_job):
    assert configure("model=llama_tiny gpu=cpu gpus=1 zero=1 precision=bf16 out=sharded").code == 0
    done = run_in_job(WITH_OPTIMIZER + LOAD_SHIFTED, python=warm_python())
    assert done.stdout == "loaded 0\n" and "python -m configurator.train.repair" in done.stderr


LOAD_UNDER_OTHER_EXPERTS = """
    saved = optimizer.sharded_param_state_dp_reshardable({})
    trainer.chunks[0].config.expert_model_parallel_size = 2
    sizes = {"per_bucket_numel": saved["per_bucket_numel"].data}
    optimizer.load_parameter_state_from_dp_reshardable(sizes)
"""


def test_state_that_was_saved_under_another_ep_is_refused(configure, run_in_job):
    assert configure("model=llama_tiny gpu=cpu gpus=1 zero=1 out=sharded").code == 0
    error = run_in_job(WITH_OPTIMIZER + LOAD_UNDER_OTHER_EXPERTS, python=warm_python()).stderr
    assert "saved with ep=1 etp=1, and cannot be loaded with ep=2 etp=1" in error


BUILD_SPLITS = """
from types import SimpleNamespace
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
tokenizer = SimpleNamespace(vocab_size=300, eod=0, unique_identifiers="any")
for corpus in ("hundred", "ten"):
    config = GPTDatasetConfig(
        random_seed=1, sequence_length=8, blend=([corpus], None), split="989000,10000,1000",
        tokenizer=tokenizer, reset_position_ids=False, reset_attention_mask=False,
        eod_mask_loss=False,
    )
    splits = BlendedMegatronDatasetBuilder(GPTDataset, [200, 4, 2], lambda: True, config).build()
    print([sorted({int(x["tokens"][0]) for x in map(split.__getitem__, range(len(split)))})
           for split in splits])
"""


def test_a_small_corpus_starts_or_is_refused_and_never_hangs(run_in_job):
    for name, documents in (("hundred", 100), ("ten", 10)):
        write_indexed(Path(name), [[number] * 8 for number in range(1, documents + 1)])
    done = run_in_job(BUILD_SPLITS, python=warm_python())
    assert done.stdout == f"{[list(range(1, 100)), [100], [100]]}\n"
    assert "ten has too few documents (10)" in done.stderr and "validation.share" in done.stderr


def test_the_users_own_sitecustomize_still_runs(run_in_job):
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("print(__name__)")
    done = run_in_job("import sys; print('torch' in sys.modules)", own_path="own")
    assert (done.stdout, done.stderr) == ("sitecustomize\nFalse\n", "")


LIST_PATCHES = """
import contextlib, importlib, sitecustomize
from configurator.train import without_triton
without_triton.apply()
for name in sitecustomize._FIXES:
    with contextlib.suppress(ModuleNotFoundError):  # not in this release
        module = importlib.import_module(name)
        for owner in (module, *(x for x in vars(module).values() if isinstance(x, type))):
            for key, value in vars(owner).items():
                if getattr(value, "__globals__", None) is vars(sitecustomize):
                    print(owner.__name__ if key == "__init__" else key.strip("_"))
"""
# What is patched, and the first release that has no need of it.
PATCHES = {
    "forward_backward_no_pipelining": "0.17",
    "forward_backward_pipelining_with_interleaving": "0.17",
    "forward_backward_pipelining_without_interleaving": "0.17",
    "schedule_async_call": "0.20",
    "send_forward_recv_forward": "0.18",
    "add_special_tokens": "0.18",
    "checkpointed_forward": "0.19",
    "get_write_results_queue": "0.20",
    "sharded_param_state_fully_reshardable": "0.20",
    **dict.fromkeys(
        (
            "load_parameter_state_from_fully_reshardable",
            "sharded_param_state_dp_reshardable",
            "load_parameter_state_from_dp_reshardable",
            "set_main_param_and_optimizer_states",
            "checkpoint",
            "MegatronDataset",
            "ColumnParallelLinear",
            "RowParallelLinear",
            "SequentialMLP",
            "TEGroupedMLP",
            "apply",
            "roll_tensor",
            "setup_embeddings_and_output_layer",
        )
    ),
}


@pytest.mark.parametrize("release", MEGATRON_RELEASES)
def test_each_release_imports_and_gets_only_the_patches_that_it_needs(run_in_job, release):
    done = run_in_job(LIST_PATCHES, own_path=python_path(release), python=warm_python())
    assert done.returncode == 0, done.stderr
    needed = {name for name, fixed in PATCHES.items() if not (fixed and at_least(release, fixed))}
    if at_least(release, "0.17"):
        needed |= {"init_persistent_async_worker"}
    if at_least(release, "0.19"):
        needed |= {"mla_fused_linear_or_default", "mtp_block_spec"}
    assert set(done.stdout.split()) == needed
