"""`hydra.compose` on our config from someone's own program, and the functions around it."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import hydra
import pytest

from configurator import InputError, NoPlanError, plan_config, read_recipe, write_job
from tests.support.team import edit, experiment, write


def composed(*overrides):
    with hydra.initialize_config_module("configurator.conf", version_base="1.3"):
        return hydra.compose("config", list(overrides))


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "model=gpt3 size=7 gpus=64",
        "model=llama_tiny model.layers=2 gpu=cpu gpus=2 tp=[2] env.A=b",
        "model=llama3_8b cluster=dgx-a100 cluster.gpu.memory_gib=70 training.seq=2048",
        "model=qwen size=0.3 sizing=scaling cluster=p5 gpu=a100 engine=bridge megatron=0.20",
        "model=conf/model/mine.yaml schedule.warmup_steps=3 checkpoints=/c/${model.name}",
    ],
)
def test_a_composed_config_plans_as_the_command_does(configure, line):
    write("model/mine", "base: gpt3_tiny\ntraining: {seq: 32}\n")
    found = plan_config(composed(*line.split(), "top=2"))
    assert [path.name for path in Path().iterdir()] == ["conf"] and len(found.candidates) == 2
    assert configure(f"{line} top=1 out=job").code == 0
    assert found.best.recipe == read_recipe("job")


def test_experiments_on_the_apps_search_path(configure):
    experiment("defaults: [override /model: gpt3_tiny]\ngpus: 2\nseed: ${gpus}\nwandb: {a: b}\n")
    config = composed(f"hydra.searchpath=[file://{Path('conf').absolute()}]", "+experiment=e")
    assert plan_config(config).best.recipe.training.seed == config.seed == 2


@pytest.mark.parametrize("line", ["model: llama_tiny", "engine: bridge"])
def test_a_plain_choice_does_not_hide_an_override(configure, line):
    experiment(line)
    search_path = f"hydra.searchpath=[file://{Path('conf').absolute()}]"
    config = composed(search_path, "+experiment=e", "model=gpt3_tiny", "engine=lightning")
    with pytest.raises(InputError, match="override /"):
        plan_config(config)


@pytest.mark.slow
def test_an_app_with_its_own_main(configure):
    search_path = "hydra: {searchpath: [pkg://configurator.conf]}"
    write("app", f"defaults: [configure, _self_]\ngpus: 2\nmine: 5\n{search_path}\n")
    Path("app.py").write_text(
        "import hydra, configurator\n"
        "@hydra.main('conf', 'app', '1.3')\n"
        "def main(config):\n"
        "    configurator.write_job(configurator.plan_config(config).best.recipe, 'job')\n"
        "main()\n"
    )
    subprocess.run([sys.executable, "app.py", "model=llama_tiny", "gpu=a100-80gb"], check=True)
    assert read_recipe("job").cluster.gpu.name == "a100-80gb"


def test_importing_the_package_imports_no_hydra():
    program = "import sys, configurator; sys.exit('hydra' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_written_job_passes_and_an_edit_is_not_lost(configure):
    recipe = plan_config(composed("model=gpt3_tiny", "launcher=slurm")).best.recipe
    assert {x.name for x in write_job(recipe, "job")} == {"recipe.yaml", "launch.sh", "job.sbatch"}
    assert read_recipe(Path("job")) == recipe and configure("check job").code == 0
    edit("job/recipe.yaml", "seed: 1234", "seed: 7")
    with pytest.raises(InputError, match="was edited"):
        write_job(recipe, "job")
    write_job(recipe, "job", overwrite=True)
    with pytest.raises(NoPlanError, match="cannot be launched"):
        write_job(replace(recipe, layout=replace(recipe.layout, tp=3)), "other")
    assert read_recipe("job") == recipe and not Path("other").exists()
