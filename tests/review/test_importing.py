"""Megatron's flags as a recipe: against our own launch files, and against Megatron's parser."""

import os
import random
import shlex
from pathlib import Path

import pytest

from configurator import modify_cfg
from configurator.cost.calibration import shipped_calibration
from configurator.engines import on_oldest_release
from configurator.files.recipe_file import read_recipe
from configurator.launchers import launch_files, support_of
from configurator.planning.check import judge, judge_script
from configurator.recipes.catalog import PRESET_FAMILIES
from configurator.recipes.schema import DataSource
from configurator.review.passthrough import emitted_flags
from tests.support.launch_scripts import GPT, PP, TP, imported, write_script
from tests.support.real_megatron.client import ask_megatron, megatron_tree
from tests.support.real_megatron.jobs import job, legal_layouts, request_for

pytestmark = pytest.mark.usefixtures("configure")
CHECKOUT = os.environ.get("MEGATRON_LM") and Path(os.environ["MEGATRON_LM"]).resolve()
needs_checkout = pytest.mark.skipif(not CHECKOUT, reason="MEGATRON_LM names no checkout")

MASKED = GPT.split(" --mock-data")[0] + " --data-path corpus --vocab-file vocab.json"
T5 = MASKED.replace("--num-layers", "--encoder-num-layers").replace("--seq-", "--encoder-seq-")
LLAMA = "--swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type=rope"
MOE = f"{LLAMA} --num-experts 8 --expert-model-parallel-size 4"
FIRST, LAST = "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"
VPP, CHUNK = "--num-virtual-stages-per-pipeline-rank", "--num-layers-per-virtual-pipeline-stage"
ACCOUNTED = "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"
LEGAL = [
    ("gpt", f"{GPT} {TP} 4 {TP}=2 --make-vocab-size-divisible-by 100"),
    ("gpt", f"{GPT} {LLAMA} --num-query-groups 4 --untie-embeddings-and-output-weights"),
    ("gpt", f"{GPT} {LLAMA} --group-query-attention --add-qkv-bias --kv-channels 64"),
    ("gpt", f"{GPT} {PP} 4 {CHUNK} 2 --use-distributed-optimizer --overlap-grad-reduce"),
    ("gpt", f"{GPT} {PP} 4 {FIRST} 3 {LAST} 5 --recompute-activations"),
    ("gpt", f"{GPT} {PP} 4 {FIRST} 6 {LAST} 2 {VPP} 2"),
    ("gpt", f"{GPT} --num-layers 22 {PP} 4 {CHUNK} 1 {ACCOUNTED}"),
    ("gpt", f"{GPT} {PP} 2 --pipeline-model-parallel-layout 'Et*5|(t*7|)*2,t*5L'"),
    ("gpt", f"{GPT} {MOE} {TP} 2 --sequence-parallel --moe-shared-expert-intermediate-size 512"),
    ("gpt", f"{GPT} --squared-relu --no-bias-gelu-fusion --fp8-format e4m3 --qk-layernorm"),
    ("bert", f"{MASKED} {PP} 2 --padded-vocab-size 30592"),
    ("bert", f"{MASKED} --bert-no-binary-head --padded-vocab-size 30592"),
    ("t5", f"{T5} --decoder-num-layers 24 --decoder-seq-length 128 --padded-vocab-size 30720"),
]
ILLEGAL = {
    f"{PP} 8 --num-layers 20": "must divide the 20 layers",
    f"{TP} 3": "must divide the 16 attention heads",
    f"{PP} 4 {CHUNK} 4": "must divide the 6 layers of a stage",
    f"{PP} 4 {VPP} 4": "must divide the 6 layers of a stage",
    f"{PP} 4 {FIRST} 4": "other 20 layers",
    f"{PP} 4 {FIRST} 6 {CHUNK} 2": "cannot go together",
    f"{PP} 2 --pipeline-model-parallel-layout 'Et*5|t*7L'": "has 12 layers",
    f"{PP} 2 {VPP} 2 --no-overlap-p2p-communication": "pp above 2",
    "--micro-batch-size 3": "must be a multiple of --micro-batch-size 3",
    "--seq-length 4096": "--max-position-embeddings 2048 is below",
    "--fp16": "exclude each other",
    "--tp-comm-overlap": "needs --sequence-parallel",
    "--overlap-param-gather --overlap-grad-reduce": "needs --use-distributed-optimizer",
    "--recompute-granularity full": "needs --recompute-method",
    "--recompute-activations --recompute-method block": "takes no --recompute-method",
    "--rampup-batch-size 16 16 1000": "either in steps or in samples",
    "--lr-warmup-iters 5 --lr-warmup-fraction 0.1": "cannot go with --lr-warmup-iters",
    "--min-lr 1": "must not exceed --lr",
    "--save out": "needs --save-interval",
    "--data-path corpus": "exclude each other",
    "--sequence-par": "no abbreviation",
    "--checkpoint-activations": "no longer takes",
    "--data-impl mmap": "no longer takes",
    "--hiden-size 8": "--hidden-size may be meant",
    "--log-interval often": "takes a whole number",
    "--swiglu true": "neither a flag nor",
    f"{MOE} --moe-router-topk 1": "needs --moe-router-pre-softmax",
}


def request(entry, flags, **more):
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    return {"world_size": 8, "argv": shlex.split(flags), "entry": entry, "env": env, **more}


@pytest.mark.slow
@pytest.mark.skipif(not megatron_tree(), reason="no Megatron tree with the command-line parser")
def test_megatron_agrees_with_what_is_read_and_with_what_is_refused():
    jobs = [imported(write_script(flags, entry=entry)) for entry, flags in LEGAL]
    assert [each.problems for each in jobs] == [[]] * len(LEGAL)
    # Megatron learns the vocabulary from its tokenizer, which the stand-in does not build.
    paddings = [50000, *[50048] * 7, 50176, 50048, 30592, 30592, 30720]
    requests = []
    for (entry, flags), each, padded in zip(LEGAL, jobs, paddings, strict=True):
        requests.append(request(entry, f"{flags} --padded-vocab-size {padded}", build=True))
        requests.append(request_for(each.recipe, build=True))
    replies = ask_megatron(requests + [request("gpt", f"{GPT} {flags}") for flags in ILLEGAL])
    for number, each in enumerate(jobs):
        original, emitted = replies[2 * number : 2 * number + 2]
        assert original["ok"] and original == emitted, LEGAL[number]
        assert original["dp"] == each.recipe.layout.dp
    refusals = dict(zip(ILLEGAL, replies[len(requests) :], strict=True))
    assert [flags for flags, reply in refusals.items() if reply["ok"]] == []


@pytest.mark.slow
def test_each_broken_rule_is_named():
    for flags, reason in ILLEGAL.items():
        assert reason in "\n".join(imported(write_script(f"{GPT} {flags}")).problems), flags


def sampled_recipe(preset, chance):
    real_data = {"data": (DataSource(path="my data/a", weight=0.3), DataSource(path="b$"))}
    training = chance.choice([{}, {**real_data, "tokenizer": "tokens/$x"}])
    training |= chance.choice([{}, {"precision": "fp16"}, {"precision": "fp8"}])
    base = on_oldest_release(job(preset, chance.choice([4, 16, 24]), gbs=96, **training))
    layouts = legal_layouts(base, zero=[0, 1, 2, 3], mbs=[1, 2])
    if support_of(base).obstacles or not len(layouts):
        return None
    return modify_cfg(base, **layouts.values(chance.randrange(len(layouts))))


@pytest.mark.slow
def test_our_launch_script_reads_back_from_its_flags_alone():
    calibration, count = shipped_calibration(), 0
    for preset in PRESET_FAMILIES:
        recipe = sampled_recipe(preset, random.Random(preset))
        if recipe is None:
            continue
        Path("launch.sh").write_text(launch_files(recipe, ["Made by: configure"])["launch.sh"])
        back, count = imported("launch.sh"), count + 1
        assert (back.problems, back.recipe.launch.extra_args) == ([], ()), preset
        assert (back.recipe.layout, back.recipe.cluster) == (recipe.layout, recipe.cluster)
        assert emitted_flags(back.recipe) == emitted_flags(recipe), preset
        ours, read = judge(recipe, calibration)[1], judge_script(back, calibration)[1]
        # The flags describe the model after a substitution, such as an output layer with a bias.
        share = 1e-3 if support_of(recipe).substitutions else 1e-9
        assert read.step_seconds == pytest.approx(ours.step_seconds, rel=share), preset
        assert read.peak_memory_gib == pytest.approx(ours.peak_memory_gib, rel=share), preset
    assert count > 40


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "file"),
    [
        ("engine=megatron-lm gpu=a100 gpus=12", "launch.sh"),
        ("engine=megatron-lm gpu=cpu gpus=2", "launch.sh"),
        ("engine=megatron-lm launcher=slurm gpus=16", "job.sbatch"),
        ("engine=megatron-core", "launch.sh"),
        ("engine=deepspeed", "launch.sh"),
    ],
)
def test_our_files_read_back_to_the_recipe_beside_them(configure, keys, file):
    assert configure(f"model=gpt3_tiny top=1 out=job {keys}").code == 0
    assert configure(f"export recipe=job/{file} out=again").code == 0
    assert read_recipe(Path("again")) == read_recipe(Path("job"))
    recipe, script = configure(f"check job job/{file} format=json").json["files"]
    assert script["step_seconds"] == recipe["step_seconds"]


def test_lengths_in_samples_and_fractions_become_steps():
    flags = GPT.replace("--train-iters 5000", "--train-samples 1280100 --lr-decay-samples 1024000")
    recipe = imported(write_script(f"{flags} --lr-warmup-fraction .01 --min-lr 3e-5")).recipe
    assert (recipe.training.steps, recipe.training.schedule.warmup_steps) == (5000, 40)
    emitted = emitted_flags(recipe)
    assert (emitted["--lr-decay-iters"], emitted["--min-lr"]) == (("4000",), ("3e-05",))


def test_megatrons_defaults_stay_where_ours_would_change_what_is_learned():
    emitted = emitted_flags(imported(write_script(f"{GPT} {MOE} --fp8-format hybrid")).recipe)
    assert emitted["--moe-router-load-balancing-type"] == ("aux_loss",)
    assert (emitted["--fp8-recipe"], emitted["--adam-beta2"]) == (("delayed",), ("0.999",))
    assert (emitted["--moe-aux-loss-coeff"], emitted["--hidden-dropout"]) == (("0.0",), ("0.1",))


def test_a_tokenizer_and_a_blend_travel_along():
    flags = GPT.split(" --mock-data")[0] + " --vocab-file v.json --merge-file m.txt"
    recipe = imported(write_script(f"{flags} --data-path 3 a 1 b")).recipe
    assert [(x.path, x.weight) for x in recipe.training.data] == [("a", 3), ("b", 1)]
    emitted = emitted_flags(recipe)
    assert emitted["--tokenizer-type"] == ("GPT2BPETokenizer",)
    assert (emitted["--merge-file"], emitted["--split"]) == (("m.txt",), ("969,30,1",))
    assert (recipe.model.vocab, recipe.model.padded_vocab) == (50257, 50304)


@pytest.mark.slow
@needs_checkout
@pytest.mark.parametrize(
    ("folder", "keys", "layout"),
    [
        ("gpt3", "gpus=128", "tp8-pp16-dp1-mbs1-zero0"),
        ("llama", "gpu=h200", "tp1-pp1-dp8-mbs1-zero1"),
        ("mixtral", "gpus=64", "tp1-pp4-ep8-dp16-mbs1-zero1"),
        ("bert", "tp=1 pp=1", "tp1-pp1-dp8-mbs4-zero0"),
        ("t5", "", "tp1-pp1-dp8-mbs64-zero0"),
    ],
)
def test_megatrons_examples_are_read_and_planned(configure, folder, keys, layout):
    (script,) = (CHECKOUT / "examples" / folder).glob("train*.sh")
    assert imported(script, *keys.split()).recipe.layout.name == layout
    assert configure(f"{keys} top=1 out=job", f"recipe={script}").code == 0
    assert configure("check job").code == 0
