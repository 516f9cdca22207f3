"""`check`, `recipe=` and `export` on someone's own script."""

import csv
import io
import json
import random
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from configurator.cost.calibration import shipped_calibration
from configurator.files.recipe_file import read_recipe
from configurator.planning.check import judge_script
from configurator.review.imported import import_job
from tests.support.launch_scripts import GPT, PP, TP, imported, write_script

TIE = 1 + shipped_calibration().tie_share
BIG = "--num-layers 32 --hidden-size 4096 --num-attention-heads 32"


def checked(configure, *words):
    return json.loads(configure("check format=json", *words).out)["files"][0]


def with_change(flags, change):
    """The script's flags after its author has followed the advice."""
    given = {f"--{x.split()[0]}": x.split()[1:] for x in flags.split("--")[1:]} | change["flags"]
    kept = {x: values for x, values in given.items() if values is not None and x.startswith("--")}
    return shlex.join(word for flag, values in kept.items() for word in (flag, *values))


def test_a_script_gets_a_verdict_and_one_flag_to_change(configure):
    code, out, _ = configure("check", write_script(f"{GPT} {TP} 8"), "gpus=16")
    assert code == 0
    assert "pretrain.sh: ok. tp8-pp1-dp2-mbs2-zero0 is legal and fits." in out
    assert f"x:\n    change {TP} 1  (now 8)\n  Then: " in out
    assert "taken to be h100" in out


def test_every_broken_rule_is_told_at_once(configure):
    script = write_script(f"{GPT} {PP} 16 --overlap-param-gather --seq-length 4096")
    code, _, err = configure("check", script)
    assert code == 1
    for part in (
        f"{PP} 16 must divide gpus=8",
        "the 24 layers",
        "needs --overlap-grad",
        "is below",
    ):
        assert part in err


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_following_the_advice_gives_what_it_promised(configure, seed):
    pick = random.Random(seed).choice
    flags = " ".join(
        [
            f"{GPT} {pick(['', BIG])} {TP} {pick([1, 2, 8])} {PP} {pick([1, 2, 3, 8, 16])}",
            f"--micro-batch-size {pick([1, 3, 16])}",
            pick(["", "--num-experts 8 --disable-bias-linear", "--transformer-impl local"]),
            pick(["", "--checkpoint-activations", "--attention-backend unfused"]),
        ]
    )
    before = checked(configure, write_script(flags, 32))
    model, training = (job := imported("pretrain.sh").recipe).model, job.training
    change = before["change"]
    if change is None:
        assert before["status"] == "ok"
        return
    after = checked(configure, write_script(with_change(flags, change), 32))
    assert (after["status"], after["step_seconds"]) == ("ok", change["step_seconds"])
    assert change["goal"] == ("faster" if before["status"] == "ok" else "works")
    if change["goal"] == "faster":
        assert after["step_seconds"] * TIE <= before["step_seconds"]
    changed = imported("pretrain.sh").recipe
    assert replace(changed.model, padded_vocab=model.padded_vocab) == model
    assert changed.training == training


@pytest.mark.slow
def test_no_smaller_change_would_do(configure):
    script = write_script(f"{GPT} {BIG} --num-layers 64 --micro-batch-size 16")
    assert len(checked(configure, script)["change"]["flags"]) > 1
    job, degrees = imported(script), [(str(2**n),) for n in range(5)]
    flags = (TP, PP, "--context-parallel-size", "--micro-batch-size")
    edits = [{flag: degree} for flag in flags for degree in degrees]
    edits += [{"--use-distributed-optimizer": ()}, {"--recompute-activations": ()}]
    for edit in edits:
        assert judge_script(import_job(job.script, edit), shipped_calibration()).problems, edit


@pytest.mark.slow
def test_the_script_is_predicted_without_the_speed_ups_that_it_lacks(configure):
    fast = f"{GPT} --global-batch-size 64 --use-distributed-optimizer"
    overlapped = f"{fast} --overlap-grad-reduce --overlap-param-gather"
    plain, quick, unfused = (
        checked(configure, write_script(flags, 32), "cluster.internode_gbps_per_gpu=25")
        for flags in (fast, overlapped, f"{overlapped} --attention-backend unfused")
    )
    assert quick["step_seconds"] < min(plain["step_seconds"], unfused["step_seconds"])
    assert quick["peak_memory_gib"] < unfused["peak_memory_gib"]


def test_unknown_values_are_named_together_and_can_be_given(configure):
    script = write_script(f"{GPT} {TP} $TP {PP} $1 --num-layers $depth --save $OUT $MORE")
    code, _, err = configure("check", script)
    assert code == 2
    for way in ("TP= or tp=", "1= or pp=", "var.depth= or model.layers=", "give MORE="):
        assert way in err
    assert "OUT" not in err
    result = checked(configure, script, "TP=2", "1=4", "var.depth=8", "MORE=--save-interval 9")
    assert (result["status"], result["layout"]["stage_layers"]) == ("ok", [2, 2, 2, 2])


def test_keys_override_the_script(configure):
    script = write_script(f"{GPT} {TP} $TP {PP} 4 --num-layers-per-virtual-pipeline-stage 2")
    keys = "tp=2 pp=1 gbs=64 gpus=32 gpu=a100 model.vocab=1000 recompute=full zero=1"
    recipe = imported(script, *keys.split()).recipe
    assert recipe.layout.name == "tp2-pp1-dp16-mbs2-zero1-full"
    assert (recipe.training.gbs, recipe.model.padded_vocab) == (64, 1024)
    assert recipe.cluster.gpu.name == "a100-80gb"


@pytest.mark.slow
def test_a_recipe_carries_flags_and_neither_secrets_nor_unknown_paths(configure):
    flags = (
        f"{GPT} --save $OUT --save-interval 5 --tensorboard-dir $LOGS/tb --manual-gc --hf-token "
        "hunter2 --wandb-project 'a $b' --no-rope-fusion --load https://me:hunter2@example.org/x"
    )
    head = "export WANDB_KEY=hunter2 NCCL_DEBUG=INFO"
    code, out, _ = configure("out=job", f"recipe={write_script(flags, head=head)}")
    assert code == 0
    launch = read_recipe(Path("job")).launch
    assert launch.extra_args == ("--manual-gc", "--wandb-project", "a $b", "--no-rope-fusion")
    assert (launch.engine, launch.env) == ("megatron-lm", {"NCCL_DEBUG": "INFO"})
    written = out + "".join(file.read_text() for file in Path("job").rglob("*.*"))
    assert "hunter2" not in written
    assert "$OUT" not in written.removeprefix(out)
    for part in ("not modelled: --no-rope-fusion", "give OUT=", "give LOGS=", "--hf-token"):
        assert part in out
    assert configure("recipe=pretrain.sh HF_TOKEN=hunter2").code == 2


def test_a_learning_rate_must_be_known_for_a_recipe_and_not_for_a_verdict(configure):
    script = write_script(f"{GPT} --lr $LR")
    assert configure("check", script).code == 0
    code, _, err = configure(f"recipe={script}")
    assert (code, "give LR= or lr=" in err) == (2, True)


def test_export_keeps_the_layout(configure):
    script = write_script(f"{GPT} {TP} 2 {PP} 2 --decoder-first-pipeline-num-layers 11")
    assert configure(f"export recipe={script} gpus=16 out=job").code == 0
    layout = read_recipe(Path("job")).layout
    assert (layout.name, layout.chunk_layers) == ("tp2-pp2-dp4-mbs2-zero0", ((11,), (13,)))


@pytest.mark.slow
def test_planning_keeps_the_axes_that_a_carried_flag_depends_on(configure):
    script = write_script(f"{GPT} {PP} 4 --defer-embedding-wgrad-compute")
    for keys, degrees in (("", {4}), ("pp=auto", {2})):  # the flag rules out pp=1
        plan = configure(f"recipe={script} top=1 format=json {keys}").json
        assert {x["layout"]["pp"] for x in plan["candidates"]} == degrees


@pytest.mark.slow
def test_a_list_of_flags_and_a_recipe_share_one_table(configure):
    Path("flags.txt").write_text(GPT.replace(" --", "\n--") + f"\n{TP} 8  # too many\n")
    assert configure("model=gpt3_tiny out=job").code == 0
    code, out, _ = configure("check flags.txt job gpus=8 gpu=a100 format=csv")
    flags, recipe = csv.DictReader(io.StringIO(out))
    assert (code, flags["change_goal"], recipe["change_goal"]) == (0, "faster", "")
    assert float(recipe["step_seconds"]) > checked(configure, "job")["step_seconds"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "keys", "code", "part"),
    [
        ("--multi-latent-attention", "", 2, "latent attention with positions other than rotary"),
        ("--num-experts 4 --moe-layer-freq [0,1]", "", 1, "lists 2 layers"),
        ("--position-embedding-type alibi", "", 2, "alibi"),
        ("--group-query-attention --num-query-groups 3", "", 1, "must divide"),
        ("--hidden-size big", "", 1, "takes a whole number"),
        (f"{TP} 0", "", 2, "must be from 1"),
        ("--num-layers 99999999", "", 2, "model.layers"),
        ("--lr nan", "", 1, "takes a number"),
        ("--pipeline-model-parallel-layout 'E(t*9999)*9999L'", "", 2, "limit"),
        ("", "gbs=0", 2, "gbs=0"),
        ("", "tp=[1,2]", 2, "one value"),
        ("", "out=x", 2, "no meaning"),
    ],
)
def test_what_cannot_be_judged_is_refused_with_its_reason(configure, flags, keys, code, part):
    result = configure(f"check {keys}", write_script(f"{GPT} {flags}"))
    assert (result.code, part in result.err) == (code, True), result.err


@pytest.mark.slow
def test_a_candidates_own_command_makes_it_again(configure):
    assert configure(f"recipe={write_script(f'{GPT} {TP} $T')} T=8 top=2 out=job").code == 0
    (file,) = Path("job/candidates").iterdir()
    command = file.read_text().split("Made by: configure ")[1].splitlines()[0]
    assert configure(f"{command} out=again").code == 0
    assert read_recipe(Path("again")) == read_recipe(file)


def test_flags_without_a_number_of_gpus_get_the_fewest_nodes(configure):
    Path("flags.txt").write_text(f"{GPT} {TP} 4 {PP} 3")
    assert imported("flags.txt").recipe.cluster.gpus == 24


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "carried"),
    [("extra_args=--finetune", ("--manual-gc", "--finetune")), ("engine=deepspeed", ())],
)
def test_carried_flags_meet_the_launch_keys(configure, keys, carried):
    assert configure(f"recipe={write_script(f'{GPT} --manual-gc')} {keys} top=1 out=job").code == 0
    assert read_recipe(Path("job")).launch.extra_args == carried


def test_a_variable_needs_a_script(configure):
    assert "Did you mean gpus?" in configure("model=gpt3 GPUS=8").err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "keys", "folder", "carried"),
    [
        ("--save a --load a", "checkpoints=new", "new", ""),
        ("--save a --load base", "checkpoints=new", "new", "--load base"),
        ("--load base", "", "base", ""),
        ("--save a --load a --finetune", "", "a", "--finetune"),
        ("--save a --load a --finetune", "checkpoints=new", "new", "--pretrained-checkpoint a"),
        ("--save a --load b --finetune --no-load-optim", "", "a", "--pretrained-checkpoint b"),
    ],
)
def test_the_weights_that_a_script_starts_from_are_kept(configure, flags, keys, folder, carried):
    script = write_script(f"{GPT} --save-interval 5 --eval-interval 5 {flags}")
    out = configure(f"export recipe={script} out=job {keys}").out
    recipe = read_recipe(Path("job"))
    assert recipe.training.checkpoints.folder == folder
    assert " ".join(recipe.launch.extra_args) == carried
    assert ("every start begins alike" in out) == carried.startswith(("--load", "--finetune"))


@pytest.mark.slow
def test_a_carried_flag_never_beats_a_key_in_silence(configure):
    flags = GPT.replace("--mock-data", "--data-path web --split 949,50,1 --lr-decay-iters 99")
    configure(f"export recipe={write_script(flags)} out=job training.validation.share=0.2")
    assert read_recipe(Path("job")).launch.extra_args == ("--lr-decay-iters", "99")
    assert "sets --lr-decay-iters, in place of" in configure("recipe=job tokens=9B top=1").out


def test_what_only_may_be_a_secret_is_left_out_too(configure):
    flags = f"{GPT} --wandb-project sk-{'x' * 20} --wandb-exp-name HF_{'x_' * 10}"
    launch = imported(write_script(flags, head="export NCCL_MYTOKEN=x")).recipe.launch
    assert "xx" not in str(launch) and "x_" not in str(launch) and not launch.env
