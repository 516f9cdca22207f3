"""`check` gives no verdict on a job that it may have misread, and no firm one beyond its model."""

from pathlib import Path

import pytest

from configurator.cost.calibration import shipped_calibration
from configurator.errors import InputError
from configurator.megatron.known_flags import flags_of_any_release
from configurator.planning.check import judge_script
from configurator.planning.fit import fit_of
from configurator.review.flags import Unmodelled
from configurator.review.memory_flags import EFFECTS
from configurator.review.proposals import held_axes
from tests.support.launch_scripts import GPT, PP, checked, imported, write_script

pytestmark = pytest.mark.usefixtures("configure")

CASES = Path(__file__).with_name("cases")
NO_MASK = "--no-create-attention-mask-in-dataloader"
NO_TOKENIZER = GPT.partition(" --tokenizer-type")[0]
RECOMPUTED_IN = "--recompute-granularity full --recompute-method uniform --recompute-num-layers"
MANY_ACTIVATIONS = f"{GPT} --micro-batch-size 32"
MUCH_STATE = f"{GPT} --hidden-size 8192"


def candidate_of(job):
    return judge_script(job, shipped_calibration()).candidate


def fit(flags, *keys, entry="gpt"):
    job = imported(write_script(flags, entry=entry), *keys)
    return fit_of(candidate_of(job), job.memory_effects)


def test_the_data_loaders_mask_counts_and_the_change_leaves_it_out(configure):
    code, result = checked(configure, CASES / "long.sh")
    assert (code, result["fit"]) == (1, "does not fit")
    assert result["change"]["steps"] == [f"add {NO_MASK}"]
    assert result["peak_memory_gib"] - result["change"]["peak_memory_gib"] == pytest.approx(
        64, 0.01
    )


def test_only_the_stages_that_read_data_hold_the_mask():
    def stages(more):
        flags = f"{GPT} {PP} 4 --seq-length 32768 --max-position-embeddings 32768 {more}"
        estimate = candidate_of(imported(write_script(flags)))._estimate
        return [sum(stage.values()) for stage in estimate.stage_gib]

    extra = [a - b for a, b in zip(stages(""), stages(NO_MASK), strict=True)]
    assert extra == pytest.approx([2, 0, 0, 2])


def test_a_job_that_ran_with_its_optimizer_on_the_host_fits():
    job = imported(CASES / "offload.sh", "gpu=a100-80gb")
    assert fit_of(candidate_of(job), job.memory_effects).verdict == "fits"


@pytest.mark.slow
def test_a_job_that_ran_with_a_capacity_factor_may_fit(configure):
    code, out, _ = configure("check", CASES / "capacity.sh")
    assert code == 0
    assert "is legal and may fit, though the estimate is too large" in out
    assert "less memory than estimated, through --moe-expert-capacity-factor" in out


@pytest.mark.parametrize(
    ("flags", "verdict", "direction"),
    [
        (GPT, "fits", None),
        (f"{GPT} --mlp-chunks-for-training 1", "fits", None),
        (f"{GPT} --no-bias-swiglu-fusion --moe-expert-capacity-factor 2", "fits", None),
        (f"{GPT} --mlp-chunks-for-training 4", "fits", "less"),
        (f"{GPT} --fp32-residual-connection", "fits", "more"),
        (f"{GPT} --fp32-residual-connection --micro-batch-size 8", "may not fit", "more"),
        (f"{GPT} {RECOMPUTED_IN} 1", "fits", None),
        (f"{GPT} {RECOMPUTED_IN} 4", "may not fit", "more or less"),
        (f"{GPT} --house-kernel", "may not fit", "more or less"),
        (f"{MANY_ACTIVATIONS} --mlp-chunks-for-training 4", "may fit", "less"),
        (f"{MANY_ACTIVATIONS} --fp32-residual-connection", "does not fit", "more"),
        (f"{MUCH_STATE} --mlp-chunks-for-training 4", "does not fit", "less"),
    ],
)
def test_a_verdict_on_memory_is_firm_only_if_no_flag_could_reverse_it(flags, verdict, direction):
    found = fit(flags)
    assert found.verdict == verdict
    told = [note.split(" memory")[0].removeprefix("It may need ") for note in found.notes]
    assert told == ([direction] if direction else [])


def test_every_flag_with_an_effect_is_one_of_megatrons():
    known = flags_of_any_release()
    assert [flag for flag in EFFECTS if flag not in known or known[flag].flag != flag] == []


@pytest.mark.slow
def test_a_job_that_could_fit_only_through_unknown_flags_gets_no_verdict(configure):
    code, result = checked(configure, write_script(f"{MANY_ACTIVATIONS} --lean", entry="mine"))
    assert (code, result["fit"], result["not_covered"]) == (2, "may fit", ["--lean"])
    assert "cannot tell" in result["problems"][0]


@pytest.mark.slow
def test_a_script_that_may_fit_can_be_exported_and_its_recipe_says_the_same(configure):
    script = write_script(f"{MANY_ACTIVATIONS} --mlp-chunks-for-training 4")
    assert configure(f"export recipe={script} out=job").code == 0
    code, result = checked(configure, "job/recipe.yaml")
    assert (code, result["fit"]) == (0, "may fit")


def test_a_large_log_without_arguments_is_told_so(configure):
    Path("train.log").write_text("NCCL INFO\n" * 110_000)
    code, _, err = configure("check train.log")
    assert (code, "has no block of arguments" in err) == (2, True)


def test_an_undecided_choice_of_flags_is_asked_for():
    with pytest.raises(InputError, match="give 1="):
        imported(CASES / "choose.sh")
    assert imported(CASES / "choose.sh", "1=brain").recipe.training.precision == "bf16"


@pytest.mark.parametrize(
    "end",
    [
        "--house-switch $MORE",
        "--house-option on ${MORE}",
        '--profile-ranks 0 "${MORE[@]}"',
        "--data-path corpus $MORE",
        "--data-path 0.3 a 0.7 b $MORE",
    ],
)
def test_a_variable_that_may_hold_flags_is_asked_for(end):
    with pytest.raises(InputError, match=r"flags may be in .*give MORE="):
        imported(write_script(f"{GPT} {end}", entry="mine"))


@pytest.mark.parametrize(
    "end",
    ["--data-path $A", "--data-path 0.3 $A 0.7 ${B}", "--data-path $A/x $A/y", "--house $A/log"],
)
def test_a_variable_that_holds_a_path_is_not(end):
    script = write_script(f"{GPT.replace('--mock-data', '')} {end}", entry="mine")
    assert imported(script).problems == []


@pytest.mark.parametrize(
    ("name", "task"), [("vlm.sh", "a vision model"), ("rl.sh", "reinforcement learning")]
)
def test_another_task_gets_no_verdict(configure, name, task):
    code, _, err = configure("check", CASES / name)
    assert (code, task in err) == (2, True)


@pytest.mark.parametrize(
    ("flags", "entry", "task"),
    [
        ("--lora-rank 8", "gpt", "adapters"),
        ("--freeze_ViT", "gpt", "a vision model"),
        ("--img-h 336", "mine", "a vision model"),
        ("--mask-only", "mine", "frozen or pruned"),
        ("--dpo-beta 0.1", "mine", "preference training"),
        ("--model-name qwen2_5-vl-32b", "mine", "a vision model"),
        ("", "qwen_vl", "a vision model"),
        ("--audio-encoder whisper", "mine", "an audio model"),
    ],
)
def test_another_task_is_recognised_by_its_flags_or_its_script(flags, entry, task):
    with pytest.raises(InputError, match=task) as raised:
        imported(write_script(f"{GPT} {flags}", entry=entry))
    assert str(Unmodelled.of({})).removesuffix(".") in str(raised.value)


@pytest.mark.parametrize("flags", ["--img-h 336", "--o-lora-rank 8", "--lora-rank 0", "--url x"])
def test_a_flag_that_only_resembles_another_task_is_no_sign(flags):
    assert imported(write_script(f"{GPT} {flags}")).recipe.model.architecture == "decoder"


def test_a_second_length_does_not_make_a_t5_of_an_unknown_script():
    with pytest.raises(InputError, match=r"give model\.architecture="):
        imported(write_script(f"{GPT} --decoder-seq-length 512", entry="mine"))


@pytest.mark.parametrize(
    "flags",
    [
        "--tokenizer-type HouseTokenizer --tokenizer-model llama3/mine.model",
        "--patch-tokenizer-type Qwen2Tokenizer",
        "--main-tokenizer-type x --vocab-file gpt2-vocab.json --vocab-size 3200",
        "--tokenizer-type Llama2Tokenizer --extra-vocab-size 293",
    ],
)
def test_the_vocabulary_of_an_unknown_tokenizer_is_asked_for(flags):
    script = write_script(f"{NO_TOKENIZER} {flags}", entry="mine")
    with pytest.raises(InputError, match=r"give model\.vocab="):
        imported(script)
    job = imported(script, "model.vocab=70000")
    assert (job.recipe.model.vocab, job.problems) == (70000, [])


def test_a_stated_vocabulary_beats_a_tokenizer_that_nobody_named():
    assert imported(write_script(f"{NO_TOKENIZER} --vocab-size 99000")).recipe.model.vocab == 99000


def test_a_tokenizer_of_another_name_does_not_get_llamas_vocabulary():
    flags = f"{NO_TOKENIZER} --tokenizer-type Llama2Tokenizer --tokenizer-model $ROOT/"
    assert imported(write_script(f"{flags}tokenizer.model")).recipe.model.vocab == 32000
    for file in ("house-100k.model", "Yi-6B-200K/tokenizer.model"):
        with pytest.raises(InputError, match=r"give model\.vocab="):
            imported(write_script(flags + file))


@pytest.mark.parametrize(
    ("flags", "entry", "code"),
    [
        ("--num-shared-experts 2", "mine", 2),
        ("--t5-swiglu", "mine", 2),
        ("--linear-attention-type gdn", "gpt", 1),
        ("--spec house.layers layer_spec", "gpt", 2),
        ("--qk-nope-head-dim 128", "gpt", 1),
    ],
)
def test_a_model_that_a_fork_may_shape_gets_no_figures(configure, flags, entry, code):
    found, result = checked(configure, write_script(f"{GPT} {flags}", entry=entry))
    assert (found, "step_seconds" in result, "change" in result) == (code, False, False)
    assert f"which model it trains, because of {flags.split()[0]}." in result["problems"][-1]


def test_a_retired_flag_beside_a_script_of_ones_own_is_not_covered():
    job = imported(write_script(f"{GPT} --data-impl mmap", entry="mine"))
    assert (job.problems, job.uncovered) == ([], ("--data-impl",))


def test_a_lack_of_memory_on_a_guessed_number_of_gpus_is_asked_about(configure):
    Path("flags.txt").write_text(f"{MUCH_STATE} --micro-batch-size 16 --use-distributed-optimizer")
    code, _, err = configure("check flags.txt")
    assert (code, "Give gpus=" in err) == (2, True)


def test_a_question_names_the_file_that_could_not_be_sourced():
    script = write_script('"${FLAGS[@]}"', head="source /site/model.sh")
    with pytest.raises(InputError, match=r"(?s)give FLAGS=.*/site/model\.sh, sourced at line 3"):
        imported(script)
    assert imported(script, f"FLAGS={GPT}").recipe.model.layers == 24


def test_a_command_that_an_undecided_condition_hides_is_asked_for():
    Path("run.sh").write_text(
        f'APP="python pretrain_gpt.py {GPT}"\n'
        'if [ $tool = a ]; then APP+=" --profile"; else APP="profiler $APP"; fi\n$APP\n'
    )
    with pytest.raises(InputError, match=r"unknown without var\.tool="):
        imported("run.sh")


@pytest.mark.parametrize("flag", ["--lr 3e-4", "--train-iters 5000"])
def test_only_a_whole_launch_fails_for_lack_of_a_rate_or_a_length(flag):
    flags = GPT.replace(flag, "")
    assert imported(write_script(flags)).problems[0].startswith(f"Megatron needs {flag.split()[0]}")
    Path("flags.txt").write_text(flags)
    assert imported("flags.txt").problems == []


@pytest.mark.slow
def test_a_plan_that_chose_headroom_is_not_told_to_give_it_up(configure):
    line = "model=llama3_70b gpus=256 tokens=2T tp=4 cp=1 mbs=1 top=2 engine=megatron-lm out=job"
    best, second = configure(f"{line} format=json").json["candidates"]
    assert second["tight"] and second["step_seconds"] * 1.055 < best["step_seconds"]
    assert checked(configure, "job/launch.sh")[1]["change"] is None


def test_a_flag_of_modelopt_is_no_problem_and_is_not_covered():
    job = imported(write_script(f"{GPT} --export-te-mcore-model"))
    assert (job.problems, job.uncovered) == ([], ("--export-te-mcore-model",))
    assert "only with ModelOpt" in job.warnings[0]


def test_settings_in_a_yaml_file_are_refused_by_name():
    with pytest.raises(InputError, match="--yaml-cfg"):
        imported(write_script("--yaml-cfg gpt.yaml"))


def test_attention_variables_must_agree_with_the_backend():
    head = "export NVTE_FUSED_ATTN=0"
    assert imported(write_script(f"{GPT} --attention-backend flash", head=head)).problems == []
    (problem,) = imported(write_script(GPT, head=head)).flag_problems
    assert "auto cannot go with NVTE_FUSED_ATTN=0" in problem.text
    assert problem.fix == {"NVTE_FUSED_ATTN": None}


def test_fp8_over_weights_in_fp32_is_not_read_as_over_bf16():
    with pytest.raises(InputError, match="without --bf16"):
        imported(write_script(GPT.replace("--bf16", "--fp8-format hybrid")))


def test_no_change_gives_sft_a_larger_micro_batch():
    assert "mbs" in held_axes(imported(write_script(f"{GPT} --sft")), works=True)


def test_a_recipes_extra_args_are_no_sign_of_another_task(configure):
    line = "model=gpt3_tiny gpus=1 top=1 engine=megatron-lm out=job"
    assert configure(line, "extra_args=--site-image latest").code == 0
    assert configure("check job").code == 0
