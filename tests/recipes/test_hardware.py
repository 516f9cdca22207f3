"""The memory of the shipped GPUs, and of the nodes that they come in."""

import json
from pathlib import Path

import pytest

from configurator.files.recipe_file import read_recipe
from configurator.recipes.hardware import cluster_of, cluster_with, shipped_gpu, shipped_names

RELEASED_RECIPE = Path(__file__).parents[1] / "data" / "recipe-format-1.yaml"
# As in public out-of-memory messages. nvidia-smi shows more, which no process can have.
CUDA_TOTALS_GIB = {
    "a100-40gb": 39.38,
    "a100-80gb": 79.14,
    "a10g": 22.06,
    "a800": 79.14,
    "b200": 178.35,
    "b300": 267.69,
    "gb200": 184.31,
    "gb300": 276.5,
    "gh200": 95.0,
    "h100": 79.11,
    "h100-pcie": 79.11,
    "h20": 95.0,
    "h200": 139.72,
    "h800": 79.11,
    "l40s": 44.34,
    "mi250x": 63.98,
    "mi300x": 191.69,
    "mi355x": 287.98,
    "rtx4090": 23.51,
    "v100-32gb": 31.73,
}


@pytest.mark.parametrize("gpu", [name for name in shipped_names("gpu") if name != "cpu"])
def test_a_gpu_holds_no_more_than_cuda_gives(gpu):
    assert 0 <= CUDA_TOTALS_GIB[gpu] - cluster_of(gpu).gpu.memory_gib < 0.05


@pytest.mark.parametrize("gpu", shipped_names("gpu"))
def test_no_gpu_inherits_a_figure_of_the_one_that_it_replaces(gpu):
    assert cluster_with(shipped_gpu(gpu), cluster_of("gb300")).gpu == cluster_of(gpu).gpu


def test_only_a_cpu_has_no_power_limit_and_only_superchips_have_a_grace():
    gpus = [cluster_of(name).gpu for name in shipped_names("gpu")]
    assert [gpu.name for gpu in gpus if gpu.power_watts is None] == ["cpu"]
    on_grace = {gpu.name: gpu.host_link_gb_per_s for gpu in gpus if gpu.host_cpu == "grace"}
    assert on_grace == {"gb200": 225, "gb300": 225, "gh200": 450}


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["h800", "A800-80GB", "h20", "GH200", "mi250x", "MI355X"])
def test_a_model_of_eight_billion_is_planned_on(configure, gpu):
    result = configure(f"model=llama3_8b gpu={gpu} gpus=16 top=1")
    assert result.code == 0, result.err
    assert gpu.lower().removesuffix("-80gb") in result.out.lower()


@pytest.fixture
def planned_cluster(configure):
    def run(line):
        result = configure(f"{line} top=1 out=job overwrite=true")
        assert result.code == 0, result.err
        return read_recipe(Path("job/recipe.yaml")).cluster

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "gib"),
    [
        ("", 2048),
        *((f"cluster=dgx-{gpu}", 2048) for gpu in ("a100", "h100", "h200", "b200")),
        ("cluster=gb200-nvl72 gpus=8", 884),
        ("gpu=gb300", 892),
        ("gpu=h100 gpus=2", 512),
        ("gpu=h100 gpus=8 gpus_per_node=4", 1024),
        ("gpu=rtx4090", 8 * 2 * 23.5),
        ("cluster=p4de", 1152),
        ("gpu=gb200 cluster.host_memory_gib=500", 500),
        ("gpu=tray.yaml", 884),
    ],
)
def test_a_node_has_its_real_host_memory(planned_cluster, keys, gib):
    Path("tray.yaml").write_text("base: gb200\nmemory_gib: 180\n")
    assert planned_cluster(f"model=llama_tiny {keys}").node_memory_gib == gib


@pytest.mark.slow
def test_a_stored_recipe_keeps_its_figures_until_the_gpu_changes(planned_cluster):
    stored = planned_cluster(f"recipe={RELEASED_RECIPE}")
    assert (stored.gpu.memory_gib, stored.node_memory_gib) == (79.647, 4 * 2 * 79.647)
    assert planned_cluster(f"recipe={RELEASED_RECIPE} gpu=gb200").node_memory_gib == 884
    assert planned_cluster("recipe=job/recipe.yaml gpu=h200 gpus=8").node_memory_gib == 2048


@pytest.mark.slow
def test_a_gpu_file_without_a_base_has_no_host_of_another_gpu(planned_cluster):
    figures = {**shipped_gpu("a10g")["gpu"], "name": "mine", "memory_gib": 20}
    del figures["host_gib_per_gpu"]
    Path("mine.yaml").write_text(json.dumps(figures))
    planned_cluster("model=llama_tiny gpu=gb200 gpus=4 gpu.pcie_gb_per_s=9")
    for job in ("recipe=job/recipe.yaml", "model=llama_tiny"):
        cluster = planned_cluster(f"{job} gpu=mine.yaml gpus=4")
        assert (cluster.node_memory_gib, cluster.gpu.pcie_gb_per_s) == (4 * 2 * 20, None)


@pytest.mark.parametrize(
    ("base", "changes", "gpus", "per_node"),
    [
        (None, {}, 8, 8),
        (None, {"gpus_per_node": 4}, 4, 4),
        (None, {"gpus": 32}, 32, 8),
        (cluster_of("h100", gpus=64), shipped_gpu("gb200"), 64, 4),
        (cluster_of("h100", gpus=64), shipped_gpu("cpu"), 1, 1),
        (cluster_of("cpu", gpus=2), {"gpus": 12}, 12, 12),
        (cluster_of("cpu", gpus=4, gpus_per_node=2), {"gpus": 12}, 12, 2),
    ],
)
def test_a_cluster_gets_the_size_that_nobody_gave(base, changes, gpus, per_node):
    cluster = cluster_with(changes, base)
    assert (cluster.gpus, cluster.gpus_per_node) == (gpus, per_node)
