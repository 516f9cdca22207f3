"""Scripts, flag lists and extra_args are read as one release of Megatron reads them."""

import json
from pathlib import Path

import pytest

from configurator.files.recipe_file import read_recipe
from configurator.review.flags import Flags, grouped
from configurator.review.passthrough import emitted_flags
from tests.support.launch_scripts import GPT, PP, TP, imported, write_script

pytestmark = pytest.mark.usefixtures("configure")

MOE = f"{GPT} --num-experts 8 --expert-model-parallel-size 2 --disable-bias-linear"
FSDP = "--use-megatron-fsdp --ckpt-format fsdp_dtensor"
SCHEDULED = GPT.replace("--global-batch-size 256", "--step-batch-size-schedule '0:32 1B:128'")


def checked(configure, flags, keys="", **more):
    script = write_script(flags, **more)
    return json.loads(configure(f"check {script} format=json {keys}").out)["files"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "release", "note"),
    [
        ("", "0.16.1", "0.16, the oldest that has its flags"),
        ("--optimizer lion", "0.17.1", "0.17, since 0.16 lacks --optimizer lion"),
        ("--eval-micro-batch-size 2", "0.18.2", "0.18, since 0.17 lacks --eval-micro-batch-size"),
        ("--no-pin-memory --nvtx-ranges", "0.21.0", "0.21, since 0.20 lacks --no-pin-memory"),
    ],
)
def test_the_oldest_release_with_its_flags_is_assumed_and_recorded(configure, flags, release, note):
    Path("flags.txt").write_text(f"{GPT} {flags}")
    for file in (write_script(f"{GPT} {flags}"), "flags.txt"):
        job = imported(file)
        assert (job.problems, job.recipe.launch.megatron) == ([], release)
        assert f"Megatron-LM is taken to be {note}; megatron= sets it." in job.notes
    assert configure("export recipe=pretrain.sh out=job").code == 0
    assert read_recipe(Path("job")).launch.megatron == release


def test_a_given_release_is_recorded_and_needs_no_note(configure):
    code, out, _ = configure(f"recipe={write_script(GPT)} megatron=0.19 top=1 out=job")
    assert code == 0 and "Megatron-LM is taken to be" not in out
    assert read_recipe(Path("job")).launch.megatron == "0.19.2"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "release", "problem"),
    [
        ("--nvtx-ranges", "0.16", "--nvtx-ranges came in Megatron-LM 0.18: give megatron=0.18"),
        ("--optimizer lion", "0.16", "--optimizer lion came in Megatron-LM 0.17"),
        (
            "--tokenizer-hf-use-fast",
            "0.21",
            "0.21 no longer takes --tokenizer-hf-use-fast: leave it out, or give megatron=0.17",
        ),
        ("--legacy-tokenizer --nvtx-ranges --record-shapes", "auto", "0.18 no longer takes --leg"),
    ],
)
def test_a_flag_of_another_release_is_named_with_that_release(flags, release, problem):
    (found,) = imported(write_script(f"{GPT} {flags}"), f"megatron={release}").problems
    assert problem in found


def test_of_an_on_and_an_off_flag_the_last_wins():
    on, off = "--moe-grouped-gemm", "--no-moe-grouped-gemm"
    for words, release, is_on in (
        ([], "0.20.1", False),
        ([on], "0.20.1", True),
        ([], "0.21.0", True),
        ([on, off], "0.21.0", False),
        ([on, off, on], "0.21.0", True),
    ):
        flags = Flags(grouped(words, release)[0], {}, release)
        assert flags.is_on("moe_grouped_gemm") == flags.switch(on) == is_on, words


def test_defaults_are_those_of_the_release():
    script = write_script(f"{MOE} {FSDP} --grad-reduce-in-bf16")
    old, new = (imported(script, f"megatron={release}") for release in ("0.17", "0.21"))
    assert (old.recipe.layout.zero, new.recipe.layout.zero) == (0, 3)
    assert (old.recipe.model.vocab, new.recipe.model.vocab) == (50000, 49999)
    assert (old.recipe.layout.dispatcher, new.recipe.layout.dispatcher) == ("allgather", "alltoall")
    assert ["--moe-grouped-gemm" in x.check_notes[0] for x in (old, new)] == [True, False]


def test_grouped_gemm_stays_off_where_a_script_turns_it_off():
    recipe = imported(write_script(f"{MOE} --no-moe-grouped-gemm --recompute-activations")).recipe
    emitted = emitted_flags(recipe)
    assert recipe.kernels.grouped_gemm is False and "--no-moe-grouped-gemm" in emitted
    assert "moe_act" not in emitted.get("--recompute-modules", ())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "keys", "head", "change"),
    [
        (MOE.replace("--bf16", "--fp16"), "gpu=v100-32gb", "", "--no-moe-grouped-gemm"),
        (
            f"{GPT} {FSDP}",
            "",
            "unset CUDA_DEVICE_MAX_CONNECTIONS",
            "--megatron-fsdp-main-grads-dtype",
        ),
    ],
)
def test_what_only_the_newest_release_refuses_gets_its_fix(configure, flags, keys, head, change):
    flags += " --num-layers 4"
    assert imported(write_script(flags, head=head), "megatron=0.20", *keys.split()).problems == []
    result = checked(configure, flags, f"megatron=0.21 {keys}", head=head)
    assert result["status"] == "failed" and list(result["change"]["flags"]) == [change]


def test_a_ramp_counts_only_where_the_release_follows_it():
    script = write_script(f"{GPT} --rampup-batch-size 16 16 1000")
    assert "either in steps or in samples" in imported(script).problems[0]
    later = imported(script, "megatron=0.18")
    assert (later.problems, later.recipe.launch.extra_args) == ([], ())
    assert "Megatron-LM 0.18 ignores --rampup-batch-size." in later.notes


@pytest.mark.slow
def test_a_schedule_of_batches_is_judged_at_each_and_predicted_at_the_last(configure):
    job = imported(write_script(SCHEDULED))
    assert (job.problems, job.recipe.training.gbs, job.recipe.launch.extra_args) == ([], 128, ())
    result = checked(configure, f"{SCHEDULED} --micro-batch-size 8 --num-layers 4")
    assert "gives batches that are no multiple of mbs=8 x dp=8" in result["problems"][0]
    change = checked(configure, f"{SCHEDULED} {TP} 8 --num-layers 4")["change"]
    assert list(change["flags"]) == [TP]


@pytest.mark.parametrize(
    ("flags", "last", "fixed"),
    [
        (f"{PP} 2 --num-virtual-stages-per-pipeline-rank 2", "0.17", "0.18"),
        ("--use-distributed-optimizer --dist-ckpt-optim-fully-reshardable", "0.19", "0.20"),
    ],
)
def test_a_bug_is_warned_of_only_in_the_releases_that_have_it(flags, last, fixed):
    script = write_script(f"{GPT} --global-batch-size 384 {flags}", 24)
    assert len(imported(script, f"megatron={last}").bug_warnings) == 1
    assert imported(script, f"megatron={fixed}").bug_warnings == ()


@pytest.mark.parametrize(
    ("flags", "what"),
    [
        ("--enable-mhc-connections", "several residual streams"),
        (f"{TP} 2 --tensor-parallel-num-weight-shards 4", "weights in more shards than tp"),
        ("--optimizer soap", "the SOAP optimizer"),
        ("--logits-load-dir teacher", "distillation"),
    ],
)
def test_what_newer_releases_add_without_a_cost_model_is_refused_by_name(configure, flags, what):
    code, _, err = configure("check", write_script(f"{GPT} {flags}"))
    assert code == 2 and f"no cost model for {what}" in err


def test_the_checkout_is_found_above_an_entry_script_among_the_examples():
    script = Path(write_script(GPT, entry="bert"))
    script.write_text(script.read_text().replace("pretrain_", "/opt/mlm/examples/bert/pretrain_"))
    launch = imported(script).recipe.launch
    assert (launch.megatron_path, launch.megatron) == ("/opt/mlm", "0.18.2")


@pytest.mark.slow
def test_extra_args_are_judged_by_the_recipes_release(configure):
    line = "model=mixtral_tiny engine=megatron-lm gpus=8 ep=2 pp=1 recompute=full top=1"
    overlap = "extra_args=--overlap-moe-expert-parallel-comm"
    code, _, err = configure(line, overlap)
    assert code == 1 and "recompute=full needs megatron=0.21" in err
    assert configure(f"{line} megatron=0.21", overlap).code == 0
    code, out, _ = configure(f"{line} megatron=0.17 extra_args=--nvtx-ranges")
    assert code == 0 and "--nvtx-ranges came in Megatron-LM 0.18: give megatron=0.18" in out


@pytest.mark.slow
def test_the_search_avoids_the_recomputation_that_needs_grouped_gemm(configure):
    line = "model=mixtral_tiny gpus=8 recompute_modules=[usual,core_attn,moe_act+mlp] format=json"

    def recomputed(more):
        candidates = configure(f"{line} recompute=selective top=30 {more}").json["candidates"]
        return {tuple(x["layout"]["recompute_modules"] or ()) for x in candidates}

    assert recomputed("") == {(), ("core_attn",), ("mlp", "moe_act")}
    assert recomputed("extra_args=--no-moe-grouped-gemm") == {("core_attn",)}


def test_our_launch_file_without_its_recipe_keeps_its_release(configure):
    assert configure("model=gpt3_tiny engine=megatron-lm megatron=0.19 top=1 out=job").code == 0
    stored = read_recipe(Path("job"))
    Path("job/recipe.yaml").unlink()
    read = imported("job/launch.sh").recipe
    assert (read.launch.megatron, read.model.vocab) == ("0.19.2", stored.model.vocab)
