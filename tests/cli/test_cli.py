import csv
import io
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

from configurator.cli.keys import SECTIONS, path_types
from configurator.files.reading import escape_interpolations
from configurator.files.recipe_file import read_recipe

TINY = "model=gpt3_tiny gpus=2 top=1 out=job"
RECIPE = Path("job/recipe.yaml")
AWKWARD = [
    "mlx5_0:1,mlx5_3:1",
    "a=b c  d",
    "~/données (1)/n[1-2]",
    'it\'s "so"',
    "back\\slash\\",
    "two\nlines\t# no comment",
    "${oc.env:HOME}",
    "\\${x} \\\\${y} ${",
    "1e-4",
    "007",
    "true",
    "key: value",
]


def test_table_gives_assumptions_ranking_and_next_command(configure):
    code, out, err = configure("model=gpt3 size=7 gpus=64")
    lines = out.splitlines()
    assert (code, err) == (0, "")
    assert lines[0].startswith("gpt3_7b: 6.66B parameters")
    assert lines[1].startswith("Assumes 64 x h100")
    assert all(title in lines[3] for title in ("tp", "memory GiB", "step s", "MFU", "days"))
    assert lines[-1].startswith("Next") and lines[-1].endswith("gpt3_7b-64xh100/launch.sh")
    assert len(list(Path("generated/gpt3_7b-64xh100/candidates").iterdir())) == 9


def test_json_has_the_documented_keys_and_names_real_files(configure):
    document = configure("model=gpt3 size=7 gpus=64 top=3 format=json").json
    model = "name family parameters active_parameters layers hidden heads kv_heads head_dim ffn"
    axes = "tp pp vpp cp ep etp dp mbs zero recompute recompute_layers sequence_parallel"
    axes += " offload recompute_modules activation_offload dispatcher ep_overlap cuda_graphs loss"
    training = "seq gbs lr tokens precision grad_precision optimizer_state_precision"
    assert set(document["model"]) == {*model.split(), "vocab", "mtp_parameters"}
    assert set(document["training"]) == set(training.split())
    assert document["considered"] >= len(document["candidates"]) == 3
    for candidate in document["candidates"]:
        assert set(candidate["layout"]) == {*axes.split(), "stage_layers", "chunk_layers"}
        assert {"step_seconds", "peak_memory_gib", "mfu", "days", "env"} <= set(candidate)
        assert candidate["kernels"]["fp8_recipe"] is None
        assert "--num-layers" in candidate["megatron_args"]
        assert read_recipe(Path(candidate["recipe"])).layout.name == candidate["name"]


def test_csv_is_alone_on_stdout(configure):
    code, out, err = configure("model=gpt3 gpus=8 top=3 format=csv")
    assert code == 0 and "No size was given" in err
    assert [row["rank"] for row in csv.DictReader(io.StringIO(out))] == ["1", "2", "3"]


def test_a_plan_only_model_gets_a_recipe_and_no_script(configure):
    document = configure(f"{TINY} model.logit_softcap=30 format=json").json
    assert document["candidates"][0]["megatron_args"] is None
    assert RECIPE.exists() and not Path("job/launch.sh").exists()
    code, _, err = configure(f"export recipe={RECIPE} out=other")
    assert code == 1 and "plan only" in err and not Path("other").exists()


@pytest.mark.slow
@pytest.mark.parametrize("size", ["7", "7B", "7b", "7000m", "7e9", "0.007T"])
def test_spellings_of_size_and_names(configure, size):
    config = yaml.safe_load(configure(f"model=GPT3 size={size} gpu=A100-80GB --cfg job").out)
    assert (config["model"]["name"], config["cluster"]["gpu"]["name"]) == ("gpt3_7b", "a100-80gb")


@pytest.mark.parametrize(
    ("typed", "pinned"), [("1,2", [1, 2]), ("[1,2]", [1, 2]), ("2", [2]), ("AUTO", "auto")]
)
def test_spellings_of_an_axis(configure, typed, pinned):
    assert yaml.safe_load(configure(f"{TINY} tp={typed} --cfg job").out)["tp"] == pinned
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_every_dotted_path_can_be_set(configure):
    """Another model, given field by field, replaces every value of the one that was named."""
    other = "gpu=b200 gpus=16 data=web extra_args=--x env.A=b checkpoints=c"
    scaled = "mixtral_8x7b model.rope_scaling.kind=linear model.rope_scaling.factor=2"
    spelled = {"training.data": "web", "launch.extra_args": "--x", "launch.env": "{A:b}"}
    paths, were_set = {path for path in path_types() if "." in path}, set()
    # Between them they have every section.
    for model in (scaled, "glm5", "nemotron3_super", "qwen35_9b", "ministral3_3b"):
        wanted = yaml.safe_load(configure(f"model={model} {other} --cfg job").out)
        config, words = OmegaConf.create(wanted), []
        for path in sorted(paths):
            value = spelled.get(path, OmegaConf.select(config, path))
            has_section = OmegaConf.select(config, path.rpartition(".")[0]) is not None
            if has_section and not OmegaConf.is_dict(value):
                words.append(f"{path}={'null' if value is None else value}")
                were_set.add(path)
        code, out, err = configure("model=bert_110m --cfg job", *words)
        assert code == 0, err
        assert all(yaml.safe_load(out)[section] == wanted[section] for section in SECTIONS)
    assert were_set == paths


@pytest.mark.slow
@pytest.mark.parametrize("text", AWKWARD)
def test_text_arrives_whole(configure, text):
    keys = ("env.X_precision", "tokenizer", "checkpoints", "data", "megatron_path")
    escaped = escape_interpolations(text)
    words = [f"{key}={text if key.startswith('env.') else escaped}" for key in keys]
    code, _, err = configure(TINY, *words, f"extra_args=--note {shlex.quote(text)}")
    assert code == 0, err
    for recipe in (read_recipe(RECIPE), OmegaConf.load(RECIPE)):
        training, launch = recipe.training, recipe.launch
        assert training.tokenizer == training.checkpoints.folder == training.data[0].path == text
        assert launch.env["X_precision"] == launch.megatron_path == launch.extra_args[1] == text


def test_a_variable_named_like_a_key_keeps_its_case_and_commas(configure):
    assert configure(f"{TINY} env.my_format=A,B").code == 0
    assert read_recipe(RECIPE).launch.env == {"my_format": "A,B"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "sources"),
    [
        ("[0.7,données/a=1,0.3,~/b c]", [("données/a=1", 0.7), ("~/b c", 0.3)]),
        ("[0.7, 'a,b', 0.3, \\${c}]", [("a,b", 0.7), ("${c}", 0.3)]),
        ("0.7 a 0.3 b", [("a", 0.7), ("b", 0.3)]),
        ("0.7,a,0.3,b", [("a", 0.7), ("b", 0.3)]),
        ("[a,b]", [("a", 1), ("b", 1)]),
        ("[{path:a,weight:2}]", [("a", 2)]),
        ("synthetic", []),
    ],
)
def test_spellings_of_a_blend(configure, typed, sources):
    assert configure(TINY, f"data={typed}").code == 0
    assert [(x.path, x.weight) for x in read_recipe(RECIPE).training.data] == sources


@pytest.mark.slow
def test_listed_flags_keep_their_spelling(configure):
    assert configure(TINY, "extra_args=[--a,1.50,007,null,--b=c]").code == 0
    assert read_recipe(RECIPE).launch.extra_args == ("--a", "1.50", "007", "null", "--b=c")
    assert configure(f"recipe={RECIPE} extra_args=null top=1 out=job").code == 0
    assert read_recipe(RECIPE).launch.extra_args == ()


def test_a_default_batch_that_moves_is_reported(configure):
    document = configure("model=gpt3 size=7 gpus=24 top=1 format=json").json
    assert any(f"gbs={document['training']['gbs']}" in note for note in document["notes"])


def test_help_lists_keys_and_names(configure):
    code, out, _ = configure("--help")
    assert code == 0 and all(x in out for x in ("grad_precision", "llama3_70b", "dgx-h100"))


@pytest.mark.slow
def test_planning_imports_no_torch_and_writes_only_out(tmp_path):
    program = (
        "import sys; from configurator.cli.main import main; code = main(sys.argv[1:]); "
        "sys.exit(code or sorted({'torch', 'megatron', 'transformers'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, *TINY.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert [path.name for path in tmp_path.iterdir()] == ["job"]
