"""Experiments, groups, interpolation and flags, as Hydra documents them."""

import codecs
import json
from pathlib import Path

import pytest
import yaml

from configurator.cli.keys import config_key, path_of, path_types
from configurator.files.recipe_file import read_recipe
from tests.cli.test_bad_input import ALIAS_BOMB, assert_refused
from tests.support.team import GLOBAL, contents, experiment, write

USE = "--config-dir conf +experiment=e"
TINY = "model=gpt3_tiny top=1"
Q8 = """
defaults:
  - override /model: qwen3_8b
  - override /gpu: h200
gpus: 64
tokens: 100B
tp: [1, 2]
out: jobs/q8-${gpus}
"""


@pytest.fixture
def resolved(configure):
    def run(line, *words):
        code, out, err = configure(f"{line} --cfg job --resolve", *words)
        assert (code, err) == (0, "")
        return yaml.safe_load(out)

    return run


@pytest.mark.slow
def test_an_experiment_plans_what_its_keys_would(configure):
    experiment(Q8)
    assert configure(f"{USE} top=2").code == 0
    assert {path.name for path in Path().iterdir()} == {"conf", "jobs"}
    configure("model=qwen3_8b gpu=h200 gpus=64 tokens=100B tp=[1,2] top=1 out=typed")
    assert read_recipe(Path("jobs/q8-64")) == read_recipe(Path("typed"))


def test_every_path_is_found_again_from_its_key_in_the_config():
    assert all(path_of(config_key(path)) == path for path in path_types())


@pytest.mark.slow
@pytest.mark.parametrize("typed", ["seq=32", "training.seq=32", "+seq=32", "++training.seq=32"])
@pytest.mark.parametrize("written", ["seq: 16", "training: {seq: 16}", "training.seq: 16"])
def test_the_command_line_wins_in_any_spelling(resolved, written, typed):
    experiment(f"model: gpt3_tiny\n{written}\nout: ${{seq}}-${{training.seq}}\n")
    assert resolved(USE)["out"] == "16-16"
    config = resolved(f"{USE} {typed}")
    assert (config["training"]["seq"], config["out"]) == (32, "32-32")


def test_the_later_file_wins_in_any_spelling(resolved):
    write("model/mine", "base: gpt3_tiny\ntraining: {seq: 8, seed: 3}\n")
    experiment("model: mine\nseq: 16\nengine: bridge\n", "parent")
    experiment("defaults: [parent]\ntraining: {seq: 32}\nlaunch: {engine: megatron-lm}\n")
    config = resolved(USE)
    assert (config["training"]["seq"], config["training"]["seed"]) == (32, 3)
    assert config["launch"]["engine"] == "megatron-lm"
    config = resolved(f"{USE} engine=Lightning model=llama_tiny")
    assert (config["launch"]["engine"], config["model"]["name"]) == ("lightning", "llama_tiny")


@pytest.mark.slow
def test_choices_follow_the_order_of_files_like_any_key(resolved, monkeypatch):
    write("config", "defaults: [_self_, experiment: null]\nmodel: gpt3_tiny\ngpu: a100\n")
    experiment("model: llama_tiny\ngpu: ${oc.env:CARD}\n")
    experiment("defaults: [_self_, e]\nmodel: bert_tiny\nmodel.layers: 1\n", "first")
    monkeypatch.setenv("CARD", "h200")

    def chosen(line):
        config = resolved(line)
        return config["model"]["name"], config["cluster"]["gpu"]["name"]

    assert chosen("-cp conf") == ("gpt3_tiny", "a100-80gb")
    assert chosen("-cp conf experiment=e") == chosen("-cp conf experiment=first")
    assert chosen("-cp conf experiment=e") == ("llama_tiny", "h200")
    for start in ("-cd conf", "hydra.searchpath=[file://conf]"):
        assert chosen(f"{start} +experiment=e gpu=b200 model=t5_tiny") == ("t5_tiny", "b200")


def test_a_later_file_for_a_section_beats_an_experiment(resolved):
    experiment("model: gpt3_tiny\nlr: 0.001\n")
    write("training/hot", "lr: 0.009\n")
    write("rates/cold", "lr: 0.0001\n")
    assert resolved(f"{USE} +training=hot")["training"]["lr"] == 0.009
    assert resolved(f"{USE} +rates@training=cold")["training"]["lr"] == 0.0001
    assert resolved(f"{USE} +training=hot lr=0.5")["training"]["lr"] == 0.5


@pytest.mark.parametrize(
    ("name", "text"),
    [("ours", GLOBAL + "launcher: slurm\naccount: me\n"), ("slurm", "account: me\n")],
)
def test_a_launcher_of_the_teams(resolved, name, text):
    write(f"launcher/{name}", text)
    launch = resolved(f"-cd conf {TINY} launcher={name}")["launch"]
    assert (launch["launcher"], launch["account"]) == ("slurm", "me")


@pytest.mark.parametrize("package", ["_global_", "_group_"])
def test_a_file_with_a_base_needs_no_package(resolved, package):
    write("model/mine", f"# @package {package}\nbase: llama_tiny\nlayers: 1\n")
    assert resolved("-cd conf model=mine")["model"]["layers"] == 1


def test_defaults_and_keys_of_the_teams_can_be_referred_to(resolved):
    config = resolved(f"{TINY} +mine=9 seed=${{oc.select:mine,1}} out=${{gpu}}")
    assert (config["training"]["seed"], config["out"]) == (9, "h100")


def test_a_key_is_taken_back(resolved):
    experiment("model: gpt3_tiny\ndays: 5\ngpus: 2\n")
    assert resolved(USE)["days"] == 5
    assert resolved(f"{USE} days=null")["days"] is None
    assert resolved(f"{USE} ~cluster.gpus ~days")["cluster"]["gpus"] == 8


@pytest.mark.slow
def test_groups_of_the_teams_own(resolved):
    write("site/a", "account: alpha\n")
    write("site/b", "account: beta\n")
    write("data/web", GLOBAL + "data: [0.7, /web, 0.3, /code]\n")
    experiment("defaults: [/site: a]\nmodel: gpt3_tiny\naccount: ${site.account}\n")
    assert resolved(USE)["launch"]["account"] == "alpha"
    assert resolved(f"{USE} site=b")["launch"]["account"] == "beta"
    assert resolved(f"{USE} site.account=c")["launch"]["account"] == "c"
    assert resolved(f"{USE} account=d")["launch"]["account"] == "d"
    assert [x["weight"] for x in resolved(f"{USE} +data=web")["training"]["data"]] == [0.7, 0.3]
    assert resolved(f"{USE} data=books")["training"]["data"][0]["path"] == "books"


def test_files_extend_shipped_ones_and_each_other(resolved, monkeypatch):
    monkeypatch.setenv("ACCOUNT", "ours")
    write("model/a", "defaults: [llama3_8b]\nlayers: 8\nffn: ${model.hidden}\n")
    write("model/b", "defaults: [a]\nlayers: 4\n")
    write("gpu/big", "defaults: [h100]\nmemory_gib: 94\n")
    write("cluster/lab", "base: dgx-a100\nlaunch:\n  account: ${oc.env:ACCOUNT}\n")
    write("cluster/half", "defaults: [lab]\ngpus_per_node: 4\n")
    config = resolved("--config-dir conf model=b cluster=half gpu=big")
    model, cluster = config["model"], config["cluster"]
    assert (model["name"], model["layers"], model["ffn"]) == ("b", 4, 4096)
    assert (cluster["gpus_per_node"], cluster["internode_gbps_per_gpu"]) == (4, 200)
    assert (cluster["gpu"]["memory_gib"], config["launch"]["account"]) == (94, "ours")


def test_a_cluster_that_names_another_gpu_has_none_of_the_first(resolved):
    write("cluster/old", "gpu: {base: a100, name: cut, memory_gib: 64}\n")
    write("cluster/new", "defaults: [old]\ngpu: h200\n")
    assert resolved(f"-cd conf {TINY} cluster=new") == resolved(f"{TINY} gpu=h200")


def test_a_teams_file_still_shadows_a_preset(resolved, recwarn):
    write("model/llama3_8b", "base: llama3_8b\nlayers: 2\n")
    assert resolved("--config-dir conf model=llama3_8b")["model"]["layers"] == 2
    assert not recwarn.list


@pytest.mark.slow
@pytest.mark.parametrize(
    "defaults",
    [
        "defaults: [model: gpt3_tiny, _self_]",
        "defaults: [model: gpt3_tiny]",
        "defaults: [config, _self_, override model: gpt3_tiny]",
        "defaults: [configure, override /model: gpt3_tiny]",
        "model: gpt3_tiny",
    ],
)
def test_a_primary_config_of_the_teams(resolved, defaults):
    write("mine", f"{defaults}\ngpus: 2\n")
    for flags in ("--config-path conf --config-name mine", "-cd conf -cn mine.yaml"):
        config = resolved(f"{flags} gpu=a100")
        assert (config["model"]["name"], config["cluster"]["gpus"]) == ("gpt3_tiny", 2)
    assert resolved("-cp conf -cn mine model=llama_tiny")["model"]["name"] == "llama_tiny"


def test_only_config_path_makes_a_teams_config_yaml_the_primary(resolved):
    write("config", "gpus: 2\n")
    assert resolved(f"--config-path conf {TINY}")["cluster"]["gpus"] == 2
    assert resolved(f"--config-dir conf {TINY}")["cluster"]["gpus"] == 8


@pytest.mark.slow
def test_interpolation_is_resolved_but_in_text_for_a_shell(configure, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    monkeypatch.setenv("COUNT", "4")
    literal = "${HOME:-a b}/${#X}"
    experiment(f"model: gpt3\nsize: 0.2\nenv:\n  A: '{literal}'\nlauncher: slurm\n")
    words = [
        "checkpoints=${oc.env:SCRATCH}/${model.name}",
        "gpus=${oc.env:COUNT}",
        "seed=${oc.env:UNSET_HERE,${gpus}}",
        "tokenizer=\\${x}",
        "out=${model}-${gpu.name}-${hydra:runtime.choices.experiment}",
        "env.B=${gpus}",
        "extra_args=--note=${gpus}",
        "sbatch_args=[--comment=${gpus}]",
    ]
    code, _, err = configure(f"{USE} top=1", *words)
    assert code == 0, err
    recipe = read_recipe(Path("gpt3-h100-e"))
    training, launch = recipe.training, recipe.launch
    assert (training.checkpoints.folder, training.seed) == ("/scratch/gpt3_200m", 4)
    assert (training.tokenizer, launch.env) == ("${x}", {"A": literal, "B": "${gpus}"})
    assert (*launch.extra_args, *launch.sbatch_args) == ("--note=${gpus}", "--comment=${gpus}")


@pytest.mark.slow
def test_a_path_that_exists_is_taken_as_it_is(configure):
    """A launch script names its own folder, whatever that is called."""
    Path("a${b}").mkdir()
    assert configure(f"{TINY} out=a${{b}}").code == 0
    assert configure("export recipe=a${b}/recipe.yaml out=a${b}").code == 0
    assert configure("check a${b}").code == 0


@pytest.mark.slow
def test_an_export_records_what_its_keys_resolved_to(configure, monkeypatch):
    configure(f"{TINY} engine=megatron-lm out=job")
    with monkeypatch.context() as patch:
        patch.setenv("ACCOUNT", "ours")
        line = "export recipe=job out=job launcher=slurm account=${oc.env:ACCOUNT}"
        assert configure(line).code == 0
    assert configure("check job").code == 0


@pytest.mark.slow
def test_cfg_and_info(configure):
    experiment(Q8)
    assert "out: jobs/q8-${gpus}\n" in configure(f"{USE} --cfg job").out
    assert configure(f"{USE} --cfg job --resolve -p out").out == "jobs/q8-64\n"
    assert "experiment: e" in configure(f"{USE} --cfg hydra").out
    assert "experiment: e" in configure(f"{USE} --info defaults-tree").out
    assert "model/qwen3_8b" in configure(f"--info {USE}").out
    assert [path.name for path in Path().iterdir()] == ["conf"]


def test_an_experiment_may_set_all_that_cfg_prints(configure, resolved):
    line = "model=mixtral_8x7b gpu=b200 gpus=16 tp=[1,2] env.A=${b} data=web"
    experiment(configure(f"{line} --cfg job").out)
    assert resolved(f"{USE} model=bert_110m") == resolved(line)


def test_a_list_of_gpus_in_a_file_compares_them(configure):
    experiment("model: gpt3_tiny\ngpus: [1, 2]\nseed: ${gpus}\nout: all\n")
    assert configure(USE).code == 0
    assert [read_recipe(Path(f"all/{n}xh100")).training.seed for n in (1, 2)] == [1, 2]


@pytest.mark.slow
def test_a_candidates_command_makes_it_again_despite_a_budget_in_a_file(configure):
    experiment("model: gpt3\ndays: 1\ntokens: 10B\ntflops: 100\n")
    assert configure(f"{USE} top=2 out=job").code == 0
    (file,) = Path("job/candidates").iterdir()
    command = file.read_text().splitlines()[1].removeprefix("# Made by: configure ")
    assert configure(f"{command} out=again").code == 0
    assert read_recipe(Path("again")) == read_recipe(file)


def test_callbacks_see_a_single_job(configure):
    experiment(f"model: gpt3_tiny\nhydra: {{callbacks: {{mine: {{_target_: {__name__}.Seen}}}}}}\n")
    assert configure(f"{USE} top=1 out=job").code == 0
    assert json.loads(Path("seen.json").read_text()) == {"out": "job", "code": 0}


class Seen:
    def on_run_end(self, config, job_return, **_):
        Path("seen.json").write_text(
            json.dumps({"out": config.out, "code": job_return.return_value})
        )

    def __getattr__(self, name):
        return lambda **_: None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")]
)
def test_an_experiment_from_windows_reads_like_a_clean_one(resolved, mark, encoding):
    file = experiment(Q8)
    clean = resolved(USE)
    text = f"---\n# Our model, by @someone\n{file.read_text()}"
    file.write_bytes(mark + text.replace("\n", "\r\n").encode(encoding))
    file.rename(file.with_suffix(".yml"))
    assert resolved(USE) == clean


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "words"),
    [
        (GLOBAL + "gups: 8\n", ["e.yaml", "Did you mean gpus"]),
        (GLOBAL + "model: {layer: 8}\n", ["e.yaml", "model.layers"]),
        (GLOBAL + "gpus: many\n", ["e.yaml", "gpus=many", "whole number"]),
        (GLOBAL + "gpus: 2\ncluster: {gpus: 4}\n", ["e.yaml", "twice"]),
        (GLOBAL + "gpus: ???\n", ["e.yaml", "leaves gpus to be set"]),
        (GLOBAL + "gpu: h10\n", ["gpu=h10", "h100"]),
        (GLOBAL + "defaults: [/site: x]\n", ["experiment/e", "site=x"]),
        (GLOBAL + "defaults: [/model: gpt3]\n", ["model", "override"]),
        (GLOBAL + "defaults: [e]\n", ["includes itself"]),
        (GLOBAL + "defaults: 5\n", ["e.yaml", "must be a list"]),
        (GLOBAL + "seed: ${gbs}\ngbs: ${seed}\n", ["cannot be resolved"]),
        (GLOBAL + "out: ${nowhere}\n", ["out=${nowhere}", "oc.env"]),
        (GLOBAL + "out: ${oc.env:UNSET_HERE}\n", ["UNSET_HERE"]),
        (GLOBAL + "out: a${\n", ["e.yaml", "\\${"]),
        (GLOBAL + "account: ${oc.env:HF_TOKEN,x}\n", ["HF_TOKEN", "secret"]),
        (GLOBAL + ALIAS_BOMB, ["e.yaml", "aliases expanded"]),
        (GLOBAL + "a: &a [x, x]\nb: ${a}${a}\nout: " + "${b}" * 2000 + "\n", ["longer than"]),
        ("defaults: [override /gpu: h200]\n", ["experiment/e", "# @package _global_"]),
        ("gpus: 8\n", ["experiment", "# @package _global_"]),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_a_mistake_in_an_experiment_is_one_line(configure, text, words):
    write("experiment/e", text)
    assert_refused(configure(f"{TINY} {USE}"), *words)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("+experiment=e", ["--config-dir"]),
        ("-cd conf +experiment=ee", ["experiment=ee", "Did you mean e?"]),
        ("-cd conf experiment=e", ["+experiment=e"]),
        ("-cd conf gups=8", ["Did you mean gpus"]),
        ("-cd conf +gups=8", ["Did you mean gpus"]),
        ("-cd conf -cn nothing", ["nothing", "not known"]),
        ("-cd conf +experiment=e,f", ["-m +experiment=e,f"]),
        ("gpu=glob(h*)", ["-m gpu=glob(h*)"]),
        ("-m hydra/launcher=ray", ["hydra/launcher=ray", "plugin"]),
        ("-m gpus=interval(1,8)", ["optuna"]),
        ("-m gpu=glob(nothing*)", ["no values"]),
        ("-m objective=cost", ["price="]),
        ("--resolve", ["--cfg job"]),
        ("--info everything", ["defaults-tree"]),
        ("checkpoints=${SCRATCH}/a", ["${oc.env:NAME}"]),
        ("tokens=x", ["tokens=20x"]),
    ],
)
def test_a_mistake_with_hydras_features_is_one_line(configure, line, words):
    experiment("gpus: 2\n")
    assert_refused(configure(f"{TINY} {line}"), *words)


def sweep(configure, line):
    return [job["settings"] for job in configure(f"{line} top=1 format=json").json["jobs"]]


@pytest.mark.slow
def test_glob_choice_and_range(configure):
    write("model/wee_tiny", "base: gpt3_tiny\n")
    line = "-m -cd conf model=glob([gpt3*tiny,wee*]) gpus=range(1,3) precision=choice(bf16)"
    expected = [{"model": x, "gpus": n} for x in ("gpt3_tiny", "wee_tiny") for n in "12"]
    assert sweep(configure, line) == expected
    assert "model=wee_tiny gpus=2 precision=bf16\n" in (
        Path("generated/sweep/model-wee_tiny_gpus-2/recipe.yaml").read_text()
    )
    assert configure("check generated/sweep").out.count(": ok.") == 4
    shuffled = sweep(configure, "-m model=gpt3_tiny seed=shuffle(range(1,5)) out=shuffled")
    assert sorted(job["seed"] for job in shuffled) == list("1234")
    assert all(read_recipe(Path(f"shuffled/seed-{n}")).training.seed == n for n in range(1, 5))


@pytest.mark.slow
def test_a_job_may_come_twice(configure):
    assert sweep(configure, "-m model=gpt3_tiny gpus=1,2,1") == [{"gpus": n} for n in "121"]


@pytest.mark.slow
def test_a_file_may_hold_the_sweep(configure):
    experiment("model: gpt3_tiny\nhydra: {mode: MULTIRUN, sweeper: {params: {gpus: '1,2'}}}\n")
    assert sweep(configure, USE) == [{"gpus": "1"}, {"gpus": "2"}]
    assert sweep(configure, f"{USE} gpus=4 seed=1,2") == [{"seed": "1"}, {"seed": "2"}]
    assert configure("check generated/sweep").code == 0


@pytest.mark.slow
def test_swept_experiments_go_to_their_own_out(configure):
    for name in "ab":
        experiment(f"model: gpt3_tiny\nout: jobs/{name}-${{gpus}}\n", name)
    assert configure("-m -cd conf +experiment=glob(*) gpus=1,2 top=1").code == 0
    assert sorted(x.name for x in Path("jobs").iterdir()) == ["a-1", "a-2", "b-1", "b-2"]
    assert set(contents("generated")) == {"sweep/summary.csv", "sweep/.generated.json"}
    assert configure("check jobs").code == 0


@pytest.mark.slow
def test_a_study_shows_progress_and_sums_its_gpu_hours(configure):
    line = "-m model=qwen sizing=scaling size=0.1,0.3 tokens=20x gpus=32 top=1 price=2"
    result = configure(f"{line} format=json")
    hours = [job["candidates"][0]["days"] * 24 * 32 for job in result.json["jobs"]]
    total = {"gpu_hours": sum(hours), "cost": 2 * sum(hours)}
    assert result.json["total"] == pytest.approx(total, rel=1e-4)
    assert result.err.startswith("[1/2] size=0.1: ok\n[2/2] size=0.3: ok\n")
    assert result.err.count("has not run on a GPU") == 1
    assert f"Total: {sum(hours):.1f} GPU-hours" in configure(line).out
