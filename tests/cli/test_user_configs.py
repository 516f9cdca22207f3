from pathlib import Path

import pytest
import yaml

from configurator.recipes.hardware import shipped_names

FILES = {
    "model/mine": "base: llama3_8b\nlayers: 8\ntraining:\n  seq: 4096\n  lr: 1e-4\n  tokens: 2T\n",
    "gpu/card": "base: h100\nmemory_gib: 94\n",
    "cluster/lab": "gpu: card\ngpus: 12\ngpus_per_node: 4\ninternode_gbps_per_gpu: 100\n",
}


def write(name, text):
    file = Path("own", f"{name}.yaml")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


@pytest.fixture
def resolved(configure):
    for name, text in FILES.items():
        write(name, text)

    def run(line):
        code, out, err = configure(f"{line} --cfg job")
        assert code == 0, err
        return yaml.safe_load(out)

    return run


def test_by_path_and_by_name_agree(resolved):
    config = resolved("--config-dir own model=mine cluster=lab")
    assert config == resolved("model=own/model/mine.yaml cluster=own/cluster/lab.yaml")
    model, training, cluster = config["model"], config["training"], config["cluster"]
    assert (model["name"], model["layers"], model["hidden"]) == ("mine", 8, 4096)
    assert (training["seq"], training["lr"], training["tokens"]) == (4096, 1e-4, 2 * 10**12)
    assert (cluster["gpus"], cluster["gpus_per_node"], cluster["gpu"]["memory_gib"]) == (12, 4, 94)


def test_an_explicit_key_beats_a_file(resolved):
    config = resolved("--config-dir own model=mine model.layers=6 cluster=lab gpu=b200 gpus=8")
    cluster = config["cluster"]
    assert config["model"]["layers"] == 6
    assert (cluster["gpus"], cluster["gpus_per_node"], cluster["gpu"]["name"]) == (8, 4, "b200")


def test_a_recipe_needs_none_of_the_files_that_made_it(configure, resolved):
    assert configure("--config-dir own model=mine cluster=lab top=1 out=job").code == 0
    Path("own").rename("gone")
    assert configure("check job/recipe.yaml").code == 0


@pytest.mark.parametrize(
    ("text", "memory_gib"),
    [
        ("gpu: ../gpu/card.yaml\n", 94),
        ("gpu:\n  base: a100\n  memory_gib: 64\n", 64),
        ("base: dgx-a100\ngpu: a100-40gb\n", 40),
    ],
)
def test_ways_for_a_cluster_to_name_its_card(resolved, text, memory_gib):
    config = resolved(f"model=gpt3_tiny cluster={write('cluster/other', text)}")
    assert config["cluster"]["gpu"]["memory_gib"] == pytest.approx(memory_gib, abs=1)


def test_a_new_section_starts_from_its_defaults(resolved):
    file = write("model/long", "base: llama3_8b\nrope_scaling: {kind: linear, factor: 2}\n")
    scaling = resolved(f"model={file}")["model"]["rope_scaling"]
    of_yarn = {"attention_factor": None, "beta_fast": 32, "beta_slow": 1, "truncate": True}
    defaults = {"original_positions": None, "low_freq_factor": 1, "high_freq_factor": 4, **of_yarn}
    assert scaling == {"kind": "linear", "factor": 2, **defaults}


@pytest.mark.parametrize(
    ("group", "text", "cause"),
    [
        ("model", "layers: 8\n", "base: llama3_8b"),
        ("model", "base: lama\n", "Did you mean llama"),
        ("model", "base: llama\nlayer: 8\n", "Did you mean layers"),
        ("model", "base: llama\nlayers: 0\n", "layers=0"),
        ("model", "base: llama\nlayers: many\n", "layers=many"),
        ("model", "base: llama\nseq: 4096\n", "under training:"),
        ("model", "base: llama\ntraining: 5\n", "training=5"),
        ("model", "defaults: [llama]\nlayers: many\n", "layers=many"),
        ("gpu", "memory_gib: 24\n", "base: h100"),
        ("gpu", "base: h100\nmemory_gib: -1\n", "memory_gib=-1"),
        ("cluster", "gpu: h300\n", "gpu=h300"),
        ("cluster", "gpu: {name: x, memory_gib: 24}\n", "base: h100"),
        ("cluster", "gpus_per_node:\n", "gpus_per_node=null"),
    ],
)
def test_a_mistake_is_told_with_its_file(configure, group, text, cause):
    file = write(f"{group}/bad", text)
    code, _, err = configure("" if group == "model" else "model=gpt3_tiny", f"{group}={file}")
    assert code == 2 and err.startswith(f"{file}: ") and cause in err, err


def test_an_unknown_name_lists_the_users_own(configure, resolved):
    code, _, err = configure("--config-dir own model=mnie")
    assert code == 2 and "Your own: mine." in err


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting", [f"{group}={name}" for group in ("gpu", "cluster") for name in shipped_names(group)]
)
def test_every_shipped_file_plans(configure, setting):
    assert configure(f"model=gpt3_tiny {setting} top=1 format=json").json["candidates"]
