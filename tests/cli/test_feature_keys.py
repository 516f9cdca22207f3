"""The keys of the speed and memory features, as people type them and as files hold them."""

import csv
import io
import re
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from configurator import InputError, plan
from configurator.files.recipe_file import read_recipe
from configurator.layouts.pins import pin_text, read_pins
from configurator.recipes import mixtral
from configurator.recipes.layout import OFFLOADABLE_MODULES, RECOMPUTABLE_MODULES, Layout
from configurator.report.features import other_settings

DENSE = "model=gpt3_126m gpus=8 pp=1 cp=1 top=1 out=job"
EXPERTS = "model=mixtral_8x7b model.layers=4 gpus=8 tp=1 pp=1 cp=1 ep=4 top=1 out=job"
MODULES = [["mla_up_proj", "mlp"]]


def printed(configure, *words):
    code, out, err = configure("model=gpt3_tiny --cfg job", *words)
    assert code == 0, err
    return yaml.safe_load(out)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("word", "allowed"),
    [
        ("ep_overlap=1", [True]),
        ("ep_overlap=0,1", [False, True]),
        ("cuda_graphs=False", [False]),
        ("cuda_graphs=off", [False]),
        ("loss=[plain,Native]", ["plain", "native"]),
        ("dispatcher=DeepEP", ["deepep"]),
        ("offload=false", ["none"]),
        ("recompute_modules=[mlp,mla_up_proj]", MODULES),
        ("recompute_modules=mla_up_proj mlp", MODULES),
        ("recompute_modules=mla_up_proj,mlp", MODULES),
        ("recompute_modules=mla_up_proj+mlp", MODULES),
        ("recompute_modules=[[mlp],[moe,mlp]]", [["mlp"], ["mlp", "moe"]]),
        ("recompute_modules=[usual,mlp]", ["usual", ["mlp"]]),
        ("recompute_modules=auto", "auto"),
        ("activation_offload=20", [20]),
        ("activation_offload=0", ["none"]),
        ("activation_offload=[none,10,20]", ["none", 10, 20]),
        ("activation_offload=[moe_act,expert_fc1]", [["expert_fc1", "moe_act"]]),
    ],
)
def test_spellings_of_a_pin(configure, word, allowed):
    assert printed(configure, word)[word.partition("=")[0]] == allowed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "libraries"),
    [
        ("deepep", ["deepep"]),
        ("[DeepEP]", ["deepep"]),
        ("hybridep,deep_ep", ["deepep", "hybridep"]),
        ("deepep hybridep deepep", ["deepep", "hybridep"]),
        ("[]", []),
        ("none", []),
        ("null", []),
    ],
)
def test_spellings_of_libraries(configure, typed, libraries):
    assert printed(configure, f"libraries={typed}")["cluster"]["libraries"] == libraries


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "way_out"),
    [
        ("libraries=deepeep", "Did you mean deepep?"),
        ("libraries=true", "Choose from deepep, hybridep"),
        ("dispatcher=flex", "Choose from alltoall"),
        ("ep_overlap=2", "true or false"),
        ("recompute_modules=[mlp,atn]", "core_attn"),
        ("recompute_modules=none", "recompute=none"),
        ("recompute_modules=mlp recompute=full", "Leave one of them out"),
        ("activation_offload=true", "a count of layers"),
        ("activation_offload=-1", "must be from 0"),
        ("fp8_recipe=mxfp8", "precision=fp8"),
        ("precision=fp8 fp8_recipe=mxfp", "Did you mean mxfp8?"),
        ("precision=fp8 fp8_recipe=mxfp8", "Blackwell"),
        ("precision=fp4", "not available on h100"),
        ("kernels.attention=flash", "is not a key"),
    ],
)
def test_bad_input_names_a_way_out(configure, words, way_out):
    code, out, err = configure(f"{DENSE} {words}")
    assert (code, out) == (2, "") and way_out in err, err


@given(
    st.lists(st.sampled_from(RECOMPUTABLE_MODULES)),
    st.integers(0, 99) | st.lists(st.sampled_from(OFFLOADABLE_MODULES)),
    st.booleans(),
)
def test_the_text_of_a_value_is_read_back(modules, offloaded, graphs):
    layout = Layout(recompute_modules=modules, activation_offload=offloaded, cuda_graphs=graphs)
    for axis in ("recompute_modules", "activation_offload", "cuda_graphs"):
        text = pin_text(axis, value := getattr(layout, axis))
        assert read_pins({axis: text})[axis] == (value,) and shlex.quote(text) == text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("word", "engine"),
    [
        ("cuda_graphs=1", "megatron-lm"),
        ("optimizer_state_precision=bf16", "megatron-lm"),
        ("precision=fp4", "megatron-lm"),
        ("cuda_graphs=0", "megatron-core"),
        ("loss=native", "megatron-core"),
    ],
)
def test_what_our_trainer_cannot_run_implies_megatron_lm(configure, word, engine):
    code, _, err = configure(f"{DENSE} gpu=b200 {word}")
    assert code == 0 and read_recipe(Path("job")).launch.engine == engine, err
    assert Path("job/launch.sh").exists()


@pytest.mark.slow
def test_a_pin_moves_an_open_release_and_a_set_one_is_offered_the_move(configure):
    line = f"{EXPERTS} ep_overlap=true recompute=full"
    assert configure(f"{line} format=json").json["megatron"] == "0.21.0"
    assert "Megatron 0.21 or later" in configure(line).out.splitlines()[1]
    code, _, err = configure(f"{line} megatron=0.18")
    assert code == 1 and "\n  megatron=0.21 " in err and "\n  ep_overlap=auto " in err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "expected"),
    [("gpu=h100", "tensorwise"), ("gpu=b200", "mxfp8"), ("gpu=b200 fp8_recipe=delayed", "delayed")],
)
def test_the_fp8_recipe_is_the_typed_one_or_the_gpus_usual(configure, words, expected):
    document = configure(f"{DENSE} precision=fp8 {words} format=json").json
    assert document["candidates"][0]["kernels"]["fp8_recipe"] == expected
    assert f"fp8 ({expected})" in configure("recipe=job top=1 pp=1").out


@pytest.mark.slow
def test_the_fp8_recipe_follows_the_request_like_any_field(configure):
    write("conf/experiment/a.yaml", "# @package _global_\nprecision: fp8\nfp8_recipe: delayed\n")
    assert configure(f"--config-dir conf +experiment=a {DENSE}").code == 0
    assert configure("check job").code == 0
    write("conf/experiment/a.yaml", "# @package _global_\nprecision: fp8\n")
    code, _, err = configure("check job")
    assert code == 1 and "`kernels.fp8_recipe: delayed` where the request leads to" in err
    assert re.search(r"kernels.fp8_recipe +delayed +tensorwise", configure("update job").out)
    recipe = Path("job/recipe.yaml")
    recipe.write_text(recipe.read_text().replace("fp8_recipe: tensorwise", "fp8_recipe: delayed"))
    assert "The recipe was edited" in configure("update job").err
    assert configure("update job keep=true").code == configure("check job").code == 0
    assert read_recipe(recipe).kernels.fp8_recipe == "delayed"


@pytest.mark.slow
def test_files_set_the_keys_and_the_folder_keeps_them(configure):
    write("conf/cluster/lab.yaml", "base: dgx-h100\nlibraries: DeepEP\n")
    keys = "cluster: lab\ndispatcher: deepep\nep_overlap: yes\nrecompute_modules: [layernorm]\n"
    write("conf/experiment/a.yaml", f"# @package _global_\n{keys}")
    assert configure(f"--config-dir conf +experiment=a {EXPERTS}").code == 0
    recipe = read_recipe(Path("job"))
    assert recipe.cluster.libraries == ("deepep",) and recipe.layout.ep_overlap
    assert (recipe.layout.dispatcher, recipe.layout.recompute) == ("deepep", "selective")
    assert configure("check job").code == 0 and "up to date" in configure("update job").out
    write("conf/experiment/a.yaml", f"# @package _global_\n{keys.replace('layernorm', 'moe_act')}")
    assert "layout.recompute_modules" in configure("check job").err
    assert configure("update job").code == 0
    assert read_recipe(Path("job")).layout.recompute_modules == ("moe_act",)
    write("conf/experiment/a.yaml", "# @package _global_\ncluster: dgx-h100\n")
    assert configure("update job").code == 0  # however well it ties, its library is gone
    assert read_recipe(Path("job")).layout.dispatcher == "alltoall"


@pytest.mark.slow
def test_a_sweep_takes_lists_as_values(configure):
    line = f"-m {EXPERTS} libraries=[],[deepep] recompute_modules=[layernorm,moe_act],moe"
    code, out, err = configure(f"{line} format=csv")
    assert code == 0, err
    recipes = [read_recipe(Path(row["recipe"])) for row in csv.DictReader(io.StringIO(out))]
    assert {(x.cluster.libraries, x.layout.recompute_modules) for x in recipes} == {
        (libraries, modules)
        for libraries in ((), ("deepep",))
        for modules in (("layernorm", "moe_act"), ("moe",))
    }
    assert configure("check job").code == 0


@pytest.mark.slow
def test_each_candidates_header_makes_it_again(configure):
    pins = "ep_overlap=[0,1] recompute_modules=[[layernorm,moe_act],[moe_act]] loss=[plain,native]"
    line = f"{EXPERTS.replace('top=1', 'top=3')} mbs=1 {pins} format=json"
    candidates = configure(line).json["candidates"]
    assert len(candidates) == 3
    for candidate in candidates[1:]:
        command = re.search("Made by: configure (.*)", Path(candidate["recipe"]).read_text())[1]
        assert configure("out=again", *shlex.split(command)).code == 0
        assert read_recipe(Path("again")) == read_recipe(Path(candidate["recipe"]))


def test_the_table_and_the_csv_show_the_features(configure):
    line = f"{EXPERTS} dispatcher=deepep recompute_modules=[layernorm,moe_act]"
    assert "recompute_modules=layernorm+moe_act." in configure(line).out
    (row,) = csv.DictReader(io.StringIO(configure(f"{line} format=csv").out))
    assert (row["dispatcher"], row["recompute_modules"]) == ("deepep", "layernorm+moe_act")


def test_a_row_spells_out_the_settings_that_not_all_rows_have():
    rows = [{"ep_overlap": True, "loss": "native"}, {"loss": "te"}, {}]
    others = other_settings([Layout(dispatcher="deepep", **row) for row in rows])
    assert others.cells == ["ep_overlap=true loss=native", "loss=te", ""]
    assert others.lines == ["Every layout above also has dispatcher=deepep."]


def test_python_takes_the_same_values():
    base = mixtral.pretrain_recipe("mixtral_8x7b", num_nodes=8)
    axes = {"tp": 1, "cp": 1, "pp": 4, "ep": 8, "recompute_modules": ["moe_act"], "ep_overlap": 0}
    best = plan(base, top=1, libraries="deepep", **axes).best
    assert best.recipe.cluster.libraries == ("deepep",) and not best.layout.ep_overlap
    assert best.layout.recompute_modules == ("moe_act",)
    with pytest.raises(InputError, match="libraries=nccl is not known"):
        plan(base, libraries=["nccl"])


@pytest.mark.slow
def test_a_stored_job_takes_expandable_segments_only_when_it_is_planned_again(configure):
    assert configure(EXPERTS).code == 0
    old = Path("job/recipe.yaml").read_text().replace("  expandable_segments: true\n", "")
    write("old.yaml", old)
    for verb, expands in (("export", False), ("top=1 tp=1 pp=1 cp=1", True)):
        assert configure(f"{verb} recipe=old.yaml out={expands}").code == 0
        assert ("expandable_segments:True" in Path(f"{expands}/launch.sh").read_text()) == expands
