"""Jobs in Megatron-LM's YAML of flags, and in the terms of Bridge, NeMo 1 and ms-swift."""

import json
from pathlib import Path

import pytest
import yaml

from configurator.cli.doubts import with_doubts
from configurator.cost.calibration import shipped_calibration
from configurator.errors import InputError
from configurator.fields import merged
from configurator.files.recipe_file import read_recipe
from configurator.recipes.catalog import find_model
from configurator.recipes.hardware import cluster_with
from configurator.review.forms.files import form_of
from configurator.review.forms.form import spelling_of
from configurator.review.imported import Script, import_job
from configurator.review.proposals import speed_ups_for
from configurator.review.source import read_launched
from configurator.sizing.counts import parameters
from tests.support.launch_scripts import GPT, checked

pytestmark = pytest.mark.usefixtures("configure")

CASES = Path(__file__).with_name("cases")
TP = "tensor_model_parallel_size"
# What makes each case a legal job on 8 GPUs.
LEGAL = {
    "flags_map.yaml": {"MODEL_ARGS": {"--tensor-model-parallel-size": 1, "--save-interval": 100}},
    "run_config.yaml": {"model": {TP: 1}},
    "nemo.yaml": {
        "model": {TP: 1, "mcore_gpt": True, "transformer_engine": True, "megatron_amp_O2": True}
    },
}
SWIFT = "megatron sft --model Qwen/Qwen2.5-7B-Instruct --max_length 2048 --dataset a.jsonl"


def written(case, **changes):
    values = merged(merged(yaml.safe_load((CASES / case).read_text()), LEGAL[case]), changes)
    Path(case).write_text(yaml.safe_dump(values))
    return case


def swift(flags="", before="NPROC_PER_NODE=8"):
    Path("sft.sh").write_text(f"{before} {SWIFT} {flags}\n")
    return "sft.sh"


def imported(file, **given):
    launched = read_launched(Path(file), given)
    cluster = cluster_with({"gpus": 8})
    return import_job(Script("job", launched, cluster, release=launched.release))


@pytest.mark.parametrize(
    ("case", "key", "step"),
    [
        (
            "flags_map.yaml",
            "--tensor-model-parallel-size ",
            "change --tensor-model-parallel-size 1",
        ),
        ("nemo.yaml", f"model.{TP}=", f"set model.{TP}: 1"),
        ("run_config.yaml", f"model.{TP}=", f"set model.{TP}: 1"),
    ],
)
def test_problems_and_changes_are_in_the_files_own_keys(configure, case, key, step):
    code, result = checked(configure, CASES / case, "gpus=8")
    assert code == 1
    assert f"{key}3 must divide the 16 attention heads" in result["problems"]
    assert f"{key}3 must divide gpus=8" in result["problems"]
    assert result["change"]["steps"] == [f"{step}  (now 3)"]


@pytest.mark.parametrize("case", LEGAL)
def test_a_legal_job_meets_no_rule_of_another_framework(case):
    changes = {"model": {TP: 2}} if case != "flags_map.yaml" else {}
    job = imported(written(case, **changes))
    assert (job.problems, job.uncovered, job.warnings) == ([], (), ())
    model = job.recipe.model
    assert (model.layers, model.hidden, model.heads, model.ffn) == (16, 2048, 16, 8192)
    assert (job.recipe.training.gbs, job.recipe.training.precision) == (64, "bf16")
    assert job.software.dense_mask == (case == "flags_map.yaml")


def test_gpus_that_the_file_does_not_name_never_fail_it(configure):
    file = written("run_config.yaml", train={"global_batch_size": 4})
    code, result = checked(configure, file)
    assert code == 2
    assert "Give gpus=" in result["problems"][0]
    Path("flags.txt").write_text(f"{GPT} --global-batch-size 4")
    assert "Give gpus=" in checked(configure, "flags.txt")[1]["problems"][0]
    assert checked(configure, CASES / "run_config.yaml")[0] == 1  # tp 3 suits no number


def test_our_own_files_are_no_form(configure):
    assert configure("model=gpt3_126m gpus=8 engine=bridge out=job").code == 0
    Path("team.yaml").write_text("trainer: {owner: me}\nmodel: {base: llama3_8b}\ngpus: 8\n")
    assert [form_of(file) for file in (*Path("job").glob("*.yaml"), Path("team.yaml"))] == [
        None
    ] * 3
    code, _, err = configure("check", written("nemo.yaml"), "model=llama3_8b")
    assert code == 2
    assert "contradict" in err


def test_a_form_becomes_a_recipe(configure):
    code, out, _ = configure("export out=job", f"recipe={written('nemo.yaml', model={TP: 2})}")
    assert code == 0
    assert "not carried over" in out
    assert read_recipe(Path("job")).layout.tp == 2


def test_a_yaml_of_flags_has_switches_lists_variables_and_repeats():
    more = (
        "  --tensor-model-parallel-size: ${TP}\n  --save-interval: 5\n  --swiglu: ${GATED:-true}\n"
        "  --qk-layernorm: false\n  --recompute-granularity: selective\n"
        "  --recompute-modules: '[layernorm core_attn]'\n  --pipeline-model-parallel-size: 2\n"
        "  --pipeline-model-parallel-layout: Et*9\\\\|t*7L\n"
    )
    Path("job.yaml").write_text((CASES / "flags_map.yaml").read_text() + more)
    with pytest.raises(InputError, match="give TP=") as error:
        imported("job.yaml")
    assert "WHERE_TO_SAVE" not in str(error.value)
    job = imported("job.yaml", TP="2")
    model, layout = job.recipe.model, job.recipe.layout
    assert (job.problems, model.gated, model.qk_norm, layout.tp) == ([], True, False, 2)
    assert (layout.recompute_modules, layout.chunk_layers) == (
        ("core_attn", "layernorm"),
        ((9,), (7,)),
    )


def test_a_vocabulary_without_merges_is_berts():
    file = written("flags_map.yaml", MODEL_ARGS={"--vocab-file": "vocab.txt"})
    assert imported(file).recipe.model.architecture == "encoder"


def _called(target, *arguments):
    return {"_target_": target, "_call_": bool(arguments), "_args_": list(arguments)}


def test_an_early_run_config_is_read_by_its_data_and_its_overrides():
    model = {
        "seq_length": 131072,
        "activation_func": _called("torch.nn.functional.silu"),
        "gated_linear_unit": True,
        "attention_backend": _called("megatron.core.transformer.enums.AttnBackend", 3),
        "cuda_graph_scope": "full",
        "moe_deepep_num_sms": 20,
        "bf16": False,
    }
    file = written(
        "run_config.yaml",
        model=model,
        dataset={"sequence_length": 1024},
        mixed_precision={"bf16": True, "grad_reduce_in_fp32": True},
        optimizer={"use_distributed_optimizer": True},
        comm_overlap={"overlap_grad_reduce": True, "data_parallel_size": 4},
    )
    job = imported(file)
    training = job.recipe.training
    assert (training.seq, training.precision, training.grad_precision) == (1024, "bf16", "fp32")
    assert (job.recipe.model.activation, job.recipe.model.ffn) == ("silu", 8192)
    assert (job.software.fused_attention, job.software.dp_overlap) == (False, True)
    assert (job.recipe.layout.zero, job.script.launched.gpus, job.uncovered) == (1, 4, ())
    step = spelling_of(job.script.launched).step("--overlap-grad-reduce", None, ())
    assert step == "set    comm_overlap.overlap_grad_reduce: false"


def test_a_folder_of_checkpoints_stands_for_its_last_run_config(configure):
    for step, tp in (("0000100", 3), ("0000200", 2)):
        Path(f"saved/iter_{step}").mkdir(parents=True)
        Path(written("run_config.yaml", model={TP: tp})).rename(
            f"saved/iter_{step}/run_config.yaml"
        )
    code, result = checked(configure, "saved", "gpus=8")
    assert (code, result["layout"]["tp"]) == (0, 2)


def test_overrides_of_a_bridge_recipe_are_no_whole_job():
    Path("a.YAML").write_text("model: {seq_length: 8}\nrng: {_target_: megatron.bridge.Rng}\n")
    with pytest.raises(InputError, match="has only some"):
        imported("a.YAML")


@pytest.mark.parametrize("case", ["run_config.yaml", "nemo.yaml"])
def test_a_key_that_we_do_not_know_is_named(case):
    job = imported(written(case, model={"my_compression": 4, "my_switch": False}))
    assert job.uncovered == ("model.my_compression",)
    assert "model.my_compression" in [effect.cause for effect in job.memory_effects]


def test_nemos_keys_and_interpolations():
    model = {
        "ffn_hidden_size": "${multiply:3, ${.hidden_size}}",
        "max_position_embeddings": "${training.model.encoder_seq_length}",
        "num_query_groups": "${divide_floor:${.num_attention_heads}, ${ratio}}",
        "activation": "fast-swiglu",
        "bias": False,
        "normalization": "layernorm1p",
        "pipeline_model_parallel_size": 2,
        "virtual_pipeline_model_parallel_size": 4,
        "activations_checkpoint_granularity": "full",
        "activations_checkpoint_method": "block",
        "activations_checkpoint_num_layers": 1,
        "ub_tp_comm_overlap": True,  # which NeMo turns off without sequence parallelism
        "tokenizer": {"library": "sentencepiece", "model": "${data_dir}/llama2.model"},
        "optim": {"name": "mcore_distributed_optim", "lr": "1e-3", "grad_sync_dtype": "bf16"},
    }
    file = written("nemo.yaml", model=model)
    with pytest.raises(InputError, match=r"model.num_query_groups .*: give var.ratio=$"):
        imported(file)
    job = imported(file, ratio="4")
    model, layout, training = job.recipe.model, job.recipe.layout, job.recipe.training
    assert (job.problems, job.uncovered) == ([], ())
    assert (model.ffn, model.kv_heads, model.vocab) == (6144, 4, 32000)
    assert (model.gated, model.ffn_bias, model.zero_centered_norm) == (True, False, True)
    assert (layout.vpp, layout.zero, layout.recompute, layout.recompute_layers) == (4, 1, "full", 1)
    assert (training.lr, training.grad_precision) == (1e-3, "bf16")
    composed = {"ratio": 4, "training": yaml.safe_load(Path(file).read_text())}
    Path("composed.yaml").write_text(yaml.safe_dump(composed))
    assert imported("composed.yaml").recipe == job.recipe


@pytest.mark.parametrize(
    ("case", "changes", "reason"),
    [
        ("flags_map.yaml", {"MODE": "rl"}, "reinforcement learning"),
        ("flags_map.yaml", {"MODE": "inference"}, "inference"),
        ("flags_map.yaml", {"MODEL_ARGS": {"--img-h": 336}}, "a vision model"),
        ("flags_map.yaml", {"MODEL_ARGS": {"--swiglu": "${GATED}"}}, "give GATED="),
        ("run_config.yaml", {"peft": {"dim": 8}}, "LoRA"),
        ("run_config.yaml", {"model": {"_target_": "a.Qwen3VLModelProvider"}}, "a vision"),
        ("run_config.yaml", {"model": {"query_pre_attn_scalar": 256}}, "Gemma"),
        ("run_config.yaml", {"mixed_precision": "bf16_with_mxfp8_mixed"}, "only a name"),
        ("run_config.yaml", {"model": {"num_layers": 1.5}}, "model.num_layers must be a whole"),
        ("run_config.yaml", {"model": {"qk_layernorm": "maybe"}}, "must be true or false"),
        ("nemo.yaml", {"model": {"peft": {"peft_scheme": "lora"}}}, "LoRA"),
        ("nemo.yaml", {"model": {"mm_cfg": {"llm": 1}}}, "a vision model"),
        ("nemo.yaml", {"model": {"bert_binary_head": True}}, "an encoder"),
        ("nemo.yaml", {"trainer": {"ppo": {"epochs": 1}}}, "reinforcement learning"),
        ("nemo.yaml", {"model": {"restore_from_path": "a.nemo"}}, "fine-tunes"),
        ("nemo.yaml", {"defaults": ["llama2_7b", "_self_"]}, "takes settings from llama2_7b"),
        ("nemo.yaml", {"model": {"num_layers": "${.num_layers}"}}, "leads to itself"),
        ("nemo.yaml", {"model": {"num_layers": "${oc.env:HOME}"}}, "give HOME="),
        ("nemo.yaml", {"model": {"num_layers": "???"}}, "cannot be known"),
    ],
)
def test_a_file_that_we_would_misread_gets_no_verdict(case, changes, reason):
    with pytest.raises(InputError, match=reason):
        imported(written(case, **changes))


def test_swifts_example_does_not_fit_even_with_short_samples(configure):
    code, result = checked(configure, CASES / "swift.sh")
    assert (code, result["fit"], result["gpus"]) == (1, "does not fit", 8)
    assert result["layout"]["ep"] == 8
    assert all(step.startswith("set --") and "_" in step for step in result["change"]["steps"])


def test_samples_that_are_not_packed_may_be_short_enough_to_fit(configure):
    flags = f"--{TP} 2 --sequence_parallel true --micro_batch_size 4 --max_length 8192"
    flags += " --recompute_granularity full --recompute_method uniform --recompute_num_layers 1"
    verdicts = [
        checked(configure, swift(f"{flags} --packing {packs}", "NPROC_PER_NODE=2"))[1]["fit"]
        for packs in ("false", "true")
    ]
    assert verdicts == ["may fit", "does not fit"]


def test_swift_has_its_own_defaults_and_names():
    job = imported(swift(f"--{TP} 2"))
    layout, training = job.recipe.layout, job.recipe.training
    assert (job.problems, job.uncovered, job.warnings) == ([], (), ())
    assert (layout.zero, layout.recompute, layout.mbs, training.gbs) == (1, "selective", 1, 16)
    assert parameters(job.recipe.model) == parameters(find_model("qwen25_7b").model)
    for name in ("virtual_pipeline_model_parallel_size", "num_virtual_stages_per_pipeline_rank"):
        job = imported(swift(f"--pipeline_model_parallel_size 2 --{name}=7"))
        assert (job.problems, job.recipe.layout.vpp) == ([], 7)
    offload = "--optimizer_cpu_offload true --use_precision_aware_optimizer"
    assert imported(swift(offload)).recipe.layout.offload == "optimizer"
    assert "--no-bias-swiglu-fusion" in imported(swift("--no_bias_swiglu_fusion true")).flags
    assert imported(swift("--recompute_method uniform")).problems
    assert imported(swift("--my_flag 3")).uncovered == ("--my_flag",)


def test_swifts_shape_comes_from_a_config_or_from_model(configure):
    config = {"model_type": "llama", "num_hidden_layers": 3, "hidden_size": 256, "vocab_size": 999}
    config |= {"num_attention_heads": 4, "intermediate_size": 512}
    Path("mine").mkdir()
    Path("mine/config.json").write_text(json.dumps(config))
    assert imported(swift("--model mine")).recipe.model.layers == 3
    file = swift("--model me/unknown")
    assert "give model=" in checked(configure, file)[1]["problems"][0]
    assert "1.24B parameters" in configure("check model=llama32_1b", file).out


def test_swifts_variables_give_the_gpus(configure):
    launched = read_launched(Path(swift(before="export NNODES=2; NPROC_PER_NODE=4")), {})
    assert (launched.nodes, launched.gpus_per_node) == (2, 4)
    code, result = checked(configure, swift(before="NNODES=$WORLD_SIZE NPROC_PER_NODE=8"))
    assert code == 2
    assert "give WORLD_SIZE= or gpus=" in result["problems"][0]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--tuner_type lora", "LoRA"),
        ("--train_type lora", "LoRA"),
        ("--model Qwen/Qwen3-VL-8B-Instruct", "a vision"),
        ("--task_type seq_cls", "a head other"),
        ("--freeze_parameters_ratio 0.5", "frozen layers"),
        ("--sequence_parallel $SP", "give SP="),
        ("--model $MODEL", "give MODEL= or model="),
        ("$MORE", "flags may be in"),
    ],
)
def test_a_swift_command_that_we_would_misread_gets_no_verdict(flags, reason):
    with pytest.raises(InputError, match=reason):
        imported(swift(flags))


def test_swifts_reinforcement_learning_is_recognised():
    Path("grpo.sh").write_text(SWIFT.replace("sft", "rlhf --rlhf_type grpo"))
    with pytest.raises(InputError, match="reinforcement learning"):
        imported("grpo.sh")


def test_nemo_without_a_number_of_nodes_is_asked_for_its_gpus(configure):
    code, result = checked(configure, written("nemo.yaml", trainer={"num_nodes": None}))
    assert (code, "give gpus=" in result["problems"][0]) == (2, True)


@pytest.mark.slow
def test_swift_is_not_told_to_overlap_tp_whose_buffers_have_a_fixed_size(configure):
    flags = f"--{TP} 4 --sequence_parallel true --packing true --max_length 8192"
    job = with_doubts(imported(swift(flags)), shipped_calibration())
    assert speed_ups_for(job) == ["dp_overlap"]
    assert checked(configure, "sft.sh")[0] == 0


def test_swift_3_does_not_say_how_its_experts_are_split_under_tp():
    flags = f"--model Qwen/Qwen3-30B-A3B --{TP} 2 --sequence_parallel true --save out"
    assert "--expert_tensor_parallel_size" in imported(swift(flags)).uncovered
    assert not imported(swift(f"{flags} --expert_tensor_parallel_size 2")).uncovered
