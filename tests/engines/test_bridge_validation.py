"""Megatron-Bridge's own code accepts our overrides, and reads them as the recipe means them.

MEGATRON_BRIDGE=<checkout> runs these tests on a checkout and its runner, in place of the wheel.
BRIDGE_FEATURE_JOBS=<count> draws more combinations of features for each kind of model.
"""

import os
from dataclasses import replace

import pytest

from configurator import modify_cfg
from configurator.engines import bridge
from configurator.engines.bridge_providers import GEMMA2, GEMMA3, base_of, runner_recipe
from configurator.engines.bridge_recipes import PROVIDERS, VANILLA_RECIPE, recipe_name
from configurator.megatron.releases import NEWEST, OLDEST
from configurator.planning.modify import reasons_against
from configurator.recipes.kernels import kernels_of
from configurator.recipes.layers import DENSE, EXPERTS, GATED_DELTA, layer_kinds, repeated
from configurator.recipes.layout import (
    DISPATCHERS,
    LIBRARIES,
    LOSSES,
    OFFLOADABLE_MODULES,
    RECOMPUTABLE_MODULES,
)
from configurator.recipes.schema import FP8_RECIPES
from configurator.sizing.counts import parameters
from tests.megatron.test_validation import our_stage_parameters
from tests.support.real_bridge.client import (
    JOB_FOLDER,
    LAST_WITH_GEMMA2,
    LAUNCH_FOLDER,
    ask_bridge,
    request_for,
)
from tests.support.real_bridge.feature_sample import feature_jobs
from tests.support.real_bridge.own_layers import CONFIGS, job_for
from tests.support.real_bridge.sample import ARCHITECTURE_PINS, ARCHITECTURES, MODELS, sampled_jobs
from tests.support.real_megatron.jobs import job

# One group, so that one process imports Bridge.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("bridge")]

# Name: overrides that spoil a good job on 8 GPUs, and words of Bridge's refusal.
MISTAKES = {
    "unknown key": (["model.num_layerz=2"], "Could not override 'model.num_layerz'"),
    "tp splits a head": (
        ["model.tensor_model_parallel_size=8", "model.num_attention_heads=12"],
        "num_attention_heads (12) must be a multiple of tensor_model_parallel_size",
    ),
    "pp does not divide the GPUs": (["model.pipeline_model_parallel_size=16"], "not divisible"),
    "stages lose a layer": (
        [
            "model.pipeline_model_parallel_size=2",
            "model.pipeline_model_parallel_layout='Et*16|t*15L'",
        ],
        "Number of decoder layers 31",
    ),
    "offload without its variable": (
        ["model.fine_grained_activation_offloading=true", "model.offload_modules=[core_attn]"],
        "NVTE_CPU_OFFLOAD_V1",
    ),
    "overlap without experts": (
        ["model.overlap_moe_expert_parallel_comm=true"],
        "expert model parallelism",
    ),
}

BUILT = {f"{model}-{pins}" for model in ARCHITECTURES for pins in (*ARCHITECTURE_PINS, "alone")}


def with_overrides(words, preset="llama3_8b", **layout):
    recipe = modify_cfg(job(preset, engine="bridge"), **layout)
    return replace(recipe, launch=replace(recipe.launch, extra_args=tuple(words)))


@pytest.fixture(scope="module")
def jobs():
    releases = (OLDEST,) if "MEGATRON_BRIDGE" in os.environ else (OLDEST, NEWEST)
    return sampled_jobs() | feature_jobs(int(os.environ.get("BRIDGE_FEATURE_JOBS", 6)), releases)


@pytest.fixture(scope="module")
def replies(jobs):
    """Bridge's reply to each job and each mistake, by name."""
    recipes = jobs | {name: with_overrides(words) for name, (words, _) in MISTAKES.items()}
    recipes["no mistake"] = with_overrides(["model.num_layers=2"])
    scope = ["model.cuda_graph_scope=[attn]"]
    recipes["own scope"] = with_overrides(scope, "qwen3_30b_a3b", ep=8, cuda_graphs=True)
    recipes["asynchronous"] = with_overrides(["checkpoint.async_save=true"])
    requests = {name: request_for(x, build=name in BUILT) for name, x in recipes.items()}
    for name, config in CONFIGS.items():
        recipes[name] = job_for(config)
        requests[name] = request_for(recipes[name], build=True, transformers=config)
    older = {name: requests.pop(name) for name, x in recipes.items() if base_of(x.model) is GEMMA2}
    requests["removed provider"] = older["gemma2_2b"]
    answers = [*ask_bridge(requests.values()), *ask_bridge(older.values(), LAST_WITH_GEMMA2)]
    return dict(zip([*requests, *older], answers, strict=True))


def test_the_sample_covers_what_the_engine_can_launch(jobs):
    layouts = [recipe.layout for recipe in jobs.values()]
    trainings = [recipe.training for recipe in jobs.values()]
    assert all(any(name.startswith(f"{model}-zero") for name in jobs) for model in MODELS)
    assert {x.precision for x in trainings} == {"bf16", "fp16", "fp32", "fp8", "fp4"}
    assert {layout.zero for layout in layouts} == {0, 1, 2, 3}
    assert {layout.recompute for layout in layouts} == {"none", "selective", "full"}
    for axis in ("tp", "pp", "vpp", "cp", "ep", "etp", "dp", "mbs"):
        assert {getattr(layout, axis) > 1 for layout in layouts} == {True, False}, axis
    pipelines = {
        (layout.vpp > 1, len({layers for rank in layout.chunk_layers for layers in rank}) > 1)
        for layout in layouts
        if layout.pp > 1
    }
    assert len(pipelines) == 4  # interleaved or not, even or not


def test_the_sample_covers_every_feature(jobs):
    layouts = [recipe.layout for recipe in jobs.values()]
    kernels = [kernels_of(recipe) for recipe in jobs.values()]
    assert {x.dispatcher for x in layouts} == set(DISPATCHERS)
    assert {x.loss for x in layouts} == set(LOSSES)
    assert {x.offload for x in layouts} == {"none", "optimizer"}
    assert len({(x.ep_overlap, x.cuda_graphs) for x in layouts}) == 4
    recomputed = {name for x in layouts for name in x.recompute_modules or ()}
    assert recomputed == set(RECOMPUTABLE_MODULES)
    offloaded = [x.activation_offload for x in layouts if x.activation_offload]
    assert {type(x) for x in offloaded} == {int, tuple}
    modules = {name for x in offloaded if isinstance(x, tuple) for name in x}
    assert modules == set(OFFLOADABLE_MODULES)
    assert {x.fp8_recipe for x in kernels} == {None, *FP8_RECIPES}
    assert {x.expandable_segments for x in kernels} == {True, False}
    assert {x.training.optimizer_state_precision for x in jobs.values()} == {"fp32", "bf16"}


def test_the_sample_covers_every_base_with_legal_jobs(jobs):
    built = [jobs[name] for name in BUILT & jobs.keys()]
    bases = {runner_recipe(recipe) for recipe in built}
    assert bases == {VANILLA_RECIPE, *map(recipe_name, PROVIDERS)}
    assert all(f"{model}-flat" in jobs for model in ARCHITECTURES)
    assert {name: bridge.support(jobs[name]).obstacles for name in jobs} == dict.fromkeys(jobs, ())
    assert {name: reasons_against(jobs[name]) for name in jobs} == {name: [] for name in jobs}


def test_bridge_accepts_every_job(jobs, replies):
    assert {name: replies[name]["error"] for name in jobs if replies[name]["error"]} == {}


@pytest.mark.parametrize("name", MISTAKES)
def test_bridge_refuses_a_mistake(replies, name):
    assert MISTAKES[name][1] in replies[name]["error"]


def test_extra_args_win_over_our_overrides(replies):
    assert replies["no mistake"]["config"]["model.num_layers"] == 2
    assert replies["own scope"]["config"]["model.cuda_graph_modules"] == ["<CudaGraphModule.attn>"]


@pytest.mark.skipif("MEGATRON_BRIDGE" in os.environ, reason="0.7.0 starts them by other modules")
def test_the_workers_of_asynchronous_saves_outlive_a_stop(replies):
    assert replies["asynchronous"]["blocks_stops"] == [True, True]


@pytest.mark.skipif("MEGATRON_BRIDGE" in os.environ, reason="the checkout may have the provider")
def test_a_release_without_the_provider_says_which_has_it(replies):
    assert "Run the job on Megatron-Bridge 0.6 or 0.7" in replies["removed provider"]["error"]


def test_each_built_stage_has_the_planned_parameters(jobs, replies):
    names = sorted(BUILT & jobs.keys())
    real = {name: replies[name]["stage_parameters"] for name in names}
    assert real == {name: our_stage_parameters(jobs[name]) for name in names}


@pytest.mark.parametrize("name", CONFIGS)
def test_layers_that_only_bridge_has_give_the_logits_of_transformers(replies, name):
    recipe, reply = job_for(CONFIGS[name]), replies[name]
    assert bridge.support(recipe)[:2] == ((), ())
    assert reply["error"] is None, reply["trace"]
    assert reply["logit_error"] < 1e-4
    assert reply["stage_parameters"] == [parameters(recipe.model)]


def shape(recipe):
    model = recipe.model
    expected = {
        "model.num_layers": model.layers,
        "model.hidden_size": model.hidden,
        "model.ffn_hidden_size": model.ffn,
        "model.num_attention_heads": model.heads,
        "model.num_query_groups": model.kv_heads,
        "model.kv_channels": model.head_dim,
        "model.vocab_size": model.padded_vocab,
        "model.share_embeddings_and_output_weights": model.tied,
        "model.normalization": {"rmsnorm": "RMSNorm", "layernorm": "LayerNorm"}[model.norm],
        "model.layernorm_epsilon": model.norm_eps,
        "model.layernorm_zero_centered_gamma": model.zero_centered_norm,
        "model.qk_layernorm": model.qk_norm and model.qk_norm_kind != "l2",
        "model.qk_l2_norm": model.qk_norm_kind == "l2",
        "model.softmax_scale": None if model.latent_attention else model.attention_scale,
        "model.add_bias_linear": model.ffn_bias,
        "model.add_qkv_bias": model.qkv_bias,
        "model.gated_linear_unit": model.gated,
        "model.hidden_dropout": model.dropout,
        "model.attention_dropout": model.score_dropout,
        "model.init_method_std": model.init_std,
        "model.num_moe_experts": model.experts or None,
    }
    if model.experts:
        expected |= {
            "model.moe_router_topk": model.top_k,
            "model.moe_ffn_hidden_size": model.active_ffn,
            "model.moe_shared_expert_intermediate_size": model.shared_expert_ffn or None,
            "model.moe_shared_expert_gate": model.shared_expert_gate,
            "model.moe_aux_loss_coeff": recipe.training.expert_balance_loss,
        }
    return expected


def activation(recipe):
    model = recipe.model
    if model.activation == "gelu_tanh" and not model.experts:
        # Megatron's fused GELU is the tanh form.
        return {"model.activation_func": "<gelu>", "model.bias_activation_fusion": True}
    name = {"gelu_tanh": "fast_gelu", "relu2": "squared_relu"}.get(model.activation)
    return {"model.activation_func": f"<{name or model.activation}>"}


def mixers(recipe):
    model, kinds = recipe.model, layer_kinds(recipe.model)
    expected = {
        "model.multi_latent_attention": bool(model.latent_attention),
        "model.softmax_type": "learnable" if model.attention_sinks else "vanilla",
        "model.attention_output_gate": model.attention_gate,
    }
    if model.rope_pattern:
        expected["model.no_rope_freq"] = [int(not kind.rope) for kind in kinds]
    if latent := model.latent_attention:
        expected |= {
            "model.q_lora_rank": latent.q_rank,
            "model.kv_lora_rank": latent.kv_rank,
            "model.qk_pos_emb_head_dim": latent.rope_dim,
            "model.qk_head_dim": model.head_dim - latent.rope_dim,
            "model.v_head_dim": latent.value_dim,
        }
    if model.indexer:
        kernel = "cudnn" if recipe.cluster.gpu.is_blackwell else "tilelang"
        expected |= {
            "model.dsa_indexer_topk": model.indexer.top_k,
            "model.dsa_kernel_backend": kernel,
        }
    if model.gated_delta:
        full = [n for n, kind in enumerate(kinds, start=1) if kind.mixer != GATED_DELTA]
        expected["model.linear_attention_freq"] = full[0]
    if model.mamba:
        expected["model.mamba_chunk_size"] = model.mamba.chunk
        expected["model.is_hybrid_model"] = True
    return expected


def routing_and_prediction(recipe):
    model, router = recipe.model, recipe.model.router
    has_experts = [int(kind.ffn == EXPERTS) for kind in layer_kinds(model)]
    expected = {
        "model.activation_func_clamp_value": model.glu_clamp,
        "model.glu_linear_offset": model.glu_offset,
        "model.moe_router_score_function": router.scores,
        "model.moe_router_enable_expert_bias": router.selection_bias != "none"
        and router.scores == "sigmoid",
        "model.moe_router_num_groups": router.groups if router.groups > 1 else None,
        "model.moe_router_topk_scaling_factor": router.scale if router.scale != 1 else None,
        "model.moe_latent_size": model.expert_latent,
        "model.mtp_use_repeated_layer": model.mtp_shared,
    }
    if model.mtp_layers:
        expected["model.mtp_num_layers"] = model.mtp_layers
        expected["model.mtp_loss_scaling_factor"] = recipe.training.mtp_loss
    if not model.hybrid_pattern and len(set(has_experts)) > 1:
        expected["model.moe_layer_freq"] = has_experts
    return expected


def test_a_hybrid_keeps_its_pattern(jobs, replies):
    hybrids = {name: recipe.model for name, recipe in jobs.items() if recipe.model.hybrid_pattern}
    assert hybrids
    for name, model in hybrids.items():
        parts = replies[name]["config"]["model.hybrid_layer_pattern"].replace("|", "").split("/")
        predictions = [model.mtp_pattern] * model.mtp_layers
        assert parts == [repeated(model.hybrid_pattern, model.layers), *predictions], name


def positions(recipe):
    model, scaling = recipe.model, recipe.model.rope_scaling
    if model.position == "none":
        return {"model.position_embedding_type": "none"}
    if base_of(model) is GEMMA3:
        return {
            "model.rotary_base": [model.rope_theta_in_window, model.rope_theta],
            "model.window_size": model.sliding_window,
            "model.interleaved_attn_pattern": [model.full_attention_every - 1, 1],
        }
    if model.latent_attention:
        return {
            "model.rotary_base": model.rope_theta,
            "model.rope_type": scaling.kind if scaling else "rope",
            "model.rotary_scaling_factor": scaling.factor if scaling else 1,
        }
    if model.position == "learned":
        return {
            "model.position_embedding_type": "learned_absolute",
            "model.seq_length": model.max_positions,
        }
    kind, window = scaling and scaling.kind, model.window_at(recipe.training.seq)
    return {
        "model.position_embedding_type": "yarn" if kind == "yarn" else "rope",
        "model.yarn_rotary_scaling_factor": scaling.factor if kind == "yarn" else None,
        "model.rotary_base": model.rope_theta,
        "model.rotary_percent": model.rope_fraction,
        "model.rope_scaling": kind == "llama3",
        "model.rope_scaling_factor": scaling.factor if kind == "llama3" else 1,
        "model.seq_len_interpolation_factor": scaling.factor if kind == "linear" else None,
        "model.window_size": [window - 1, 0] if window else None,
        "model.window_attn_skip_freq": model.full_attention_every if window else None,
    }


def parallelism(recipe):
    layout = recipe.layout
    sharding = {2: "optim_grads", 3: "optim_grads_params"}.get(layout.zero, "no_shard")
    expected = {
        "model.tensor_model_parallel_size": layout.tp,
        "model.sequence_parallel": layout.sequence_parallel,
        "model.pipeline_model_parallel_size": layout.pp,
        "model.virtual_pipeline_model_parallel_size": layout.vpp if layout.vpp > 1 else None,
        "model.overlap_p2p_comm": layout.vpp > 1,
        "model.context_parallel_size": layout.cp,
        "model.expert_model_parallel_size": layout.ep,
        "model.deallocate_pipeline_outputs": True,
        "model.gradient_accumulation_fusion": layout.zero < 2,
        "data_parallel_size": layout.dp,
        "optimizer.use_distributed_optimizer": layout.zero > 0,
        "ddp.use_distributed_optimizer": layout.zero > 0,
        "ddp.use_megatron_fsdp": layout.zero > 1,
        "ddp.data_parallel_sharding_strategy": sharding,
    }
    if recipe.model.experts:
        expected["model.expert_tensor_parallel_size"] = layout.etp
    return expected


def recomputation(recipe):
    mode, layers = recipe.layout.recompute, recipe.layout.recompute_layers
    expected = {"model.recompute_granularity": None if mode == "none" else mode}
    if mode == "full":
        expected["model.recompute_method"] = "block" if layers else "uniform"
        expected["model.recompute_num_layers"] = layers or 1
    if mode == "selective":
        more = ("layernorm", "moe_act") if kernels_of(recipe).grouped_gemm else ()
        modules = recipe.layout.recompute_modules or ("core_attn", *more)
        expected["model.recompute_modules"] = list(modules)
    return expected


def exchange_and_loss(recipe):
    layout = recipe.layout
    expected = {
        "model.overlap_moe_expert_parallel_comm": layout.ep_overlap,
        "model.moe_shared_expert_overlap": False,
        "model.cross_entropy_loss_fusion": layout.loss != "plain",
        "comm_overlap": None,  # it would overwrite every overlap
    }
    if layout.dispatcher in LIBRARIES:
        expected["model.moe_token_dispatcher_type"] = "flex"
        expected["model.moe_flex_dispatcher_backend"] = layout.dispatcher
    elif recipe.model.experts:
        expected["model.moe_token_dispatcher_type"] = layout.dispatcher
    if layout.loss != "plain":
        expected["model.cross_entropy_fusion_impl"] = layout.loss
    if not layout.ep_overlap:
        expected["model.delay_wgrad_compute"] = False
    return expected


def graphs(recipe):
    model, layout = recipe.model, recipe.layout
    has_yarn = model.rope_scaling and model.rope_scaling.kind == "yarn"
    is_whole = not (model.experts or model.hybrid_pattern or has_yarn)
    has_mlp = any(kind.ffn == DENSE for kind in layer_kinds(model))
    router = model.experts and "moe" not in (layout.recompute_modules or ())
    parts = {
        "attn": model.latent_attention or not has_yarn,
        "mlp": has_mlp and not layout.ep_overlap,
        "moe_router": router,
        "moe_preprocess": router,
        "mamba": model.mamba,
    }
    is_partial = layout.cuda_graphs and not is_whole
    modules = [f"<CudaGraphModule.{name}>" for name in parts if is_partial and parts[name]]
    return {
        "model.cuda_graph_impl": "transformer_engine" if layout.cuda_graphs else "none",
        "model.cuda_graph_modules": modules,
        "model.use_te_rng_tracker": layout.cuda_graphs,
        "rng.te_rng_tracker": layout.cuda_graphs,
    }


def offload_and_moments(recipe):
    offloaded, on_host = recipe.layout.activation_offload, recipe.layout.offload == "optimizer"
    layers = offloaded if isinstance(offloaded, int) else 0
    modules = list(offloaded) if isinstance(offloaded, tuple) else []
    is_narrow = recipe.training.optimizer_state_precision == "bf16"
    moment = "<torch.bfloat16>" if is_narrow else "<torch.float32>"
    return {
        "model.cpu_offloading": layers > 0,
        "model.cpu_offloading_num_layers": layers,
        "model.cpu_offloading_weights": False,
        "model.fine_grained_activation_offloading": bool(modules),
        "model.offload_modules": modules,
        "optimizer.optimizer_cpu_offload": on_host,
        "optimizer.optimizer_offload_fraction": float(on_host),
        "optimizer.use_precision_aware_optimizer": on_host or is_narrow,
        "optimizer.exp_avg_dtype": moment,
        "optimizer.exp_avg_sq_dtype": moment,
        "optimizer.main_params_dtype": "<torch.float32>",
        "checkpoint.async_save": False,
    }


def quantization(recipe):
    layout, scaling = recipe.layout, kernels_of(recipe).fp8_recipe
    formats = {"delayed": "hybrid", "tensorwise": "hybrid", "blockwise": "e4m3", "mxfp8": "e4m3"}
    updates_fp8 = layout.offload == "none" or scaling == "delayed"
    fp8_weights = bool(scaling) and layout.zero > 0 and updates_fp8
    reuses_buffer = fp8_weights and scaling == "mxfp8" and layout.zero == 1
    expected = {
        "model.fp8": formats.get(scaling),
        "model.fp8_param": fp8_weights,
        "ddp.fp8_param_gather": fp8_weights,
        "ddp.reuse_grad_buf_for_mxfp8_param_ag": reuses_buffer,
        "optimizer.reuse_grad_buf_for_mxfp8_param_ag": reuses_buffer,
        "model.fp8_amax_history_len": 1024 if scaling == "delayed" else 1,
        "model.fp8_dot_product_attention": False,
        "model.first_last_layers_bf16": False,
        "model.fp4": "e2m1" if recipe.training.precision == "fp4" else None,
        "model.fp4_recipe": "nvfp4",
        "ddp.fp4_param_gather": False,
    }
    if scaling:
        expected["model.fp8_recipe"] = expected["optimizer.fp8_recipe"] = scaling
    return expected


def precision(recipe):
    training = recipe.training
    dtype = {"fp16": "float16", "fp32": "float32"}.get(training.precision, "bfloat16")
    expected = {"ddp.grad_reduce_in_fp32": training.grad_precision == "fp32"}
    for section in ("model", "optimizer"):
        expected[f"{section}.params_dtype"] = f"<torch.{dtype}>"
        expected[f"{section}.bf16"] = dtype == "bfloat16"
        expected[f"{section}.fp16"] = dtype == "float16"
    if recipe.layout.pp > 1:
        expected["model.pipeline_dtype"] = f"<torch.{dtype}>"
    if recipe.layout.zero > 1 and training.grad_precision == "fp32":
        expected["ddp.megatron_fsdp_main_grads_dtype"] = "<torch.float32>"
    return expected


def batch_and_schedule(recipe):
    training, optimizer = recipe.training, recipe.training.optimizer
    return {
        "train.micro_batch_size": recipe.layout.mbs,
        "train.global_batch_size": training.gbs,
        "model.seq_length": training.seq,
        "dataset.sequence_length": training.seq,
        "optimizer.lr": training.lr,
        "optimizer.min_lr": pytest.approx(training.lr * training.schedule.min_lr_fraction),
        "optimizer.adam_beta1": optimizer.beta1,
        "optimizer.adam_beta2": optimizer.beta2,
        "optimizer.adam_eps": optimizer.eps,
        "optimizer.clip_grad": optimizer.clip_grad,
        "scheduler.start_weight_decay": optimizer.weight_decay,
        "scheduler.end_weight_decay": optimizer.weight_decay,
        "scheduler.lr_decay_style": training.schedule.decay,
        # Bridge derives these two, and counts them in sequences.
        "scheduler.lr_decay_steps": training.steps * training.gbs,
        "scheduler.lr_warmup_steps": training.schedule.warmup_steps * training.gbs,
        "rng.seed": training.seed,
        "dataset.random_seed": training.seed,
        "dataset.mock": not training.data,
    }


@pytest.mark.parametrize(
    "meaning",
    [
        *(shape, activation, mixers, routing_and_prediction, positions),
        *(parallelism, recomputation, precision, batch_and_schedule),
        *(exchange_and_loss, graphs, offload_and_moments, quantization),
    ],
)
def test_the_validated_config_holds_what_the_recipe_means(jobs, replies, meaning):
    for name, recipe in jobs.items():
        expected, config = meaning(recipe), replies[name]["config"]
        assert {key: config[key] for key in expected} == expected, name


def test_the_allocator_expands_only_where_the_recipe_says_so(jobs, replies):
    for name, recipe in jobs.items():
        setting = f"expandable_segments:{recipe.kernels.expandable_segments is not False}"
        assert replies[name]["env"]["PYTORCH_CUDA_ALLOC_CONF"] == setting, name


def test_16_bit_moments_are_widened_on_the_host_for_a_save(jobs, replies):
    key = "checkpoint.stage_precision_aware_optimizer_state_on_cpu"
    for name, recipe in jobs.items():
        is_staged = recipe.training.optimizer_state_precision == "bf16" and recipe.layout.zero == 1
        if base_of(recipe.model) is GEMMA2:  # its release has no such key
            assert key not in replies[name]["config"], name
        elif "MEGATRON_BRIDGE" not in os.environ:
            assert replies[name]["config"][key] == is_staged, name


def test_each_pipeline_chunk_gets_the_planned_layers(jobs, replies):
    for name, recipe in jobs.items():
        assert replies[name]["chunk_layers"] == [list(rank) for rank in recipe.chunk_layers], name


DATA_AND_FOLDERS = {
    "llama3": {
        "tokenizer.tokenizer_type": "NullTokenizer",
        "tokenizer.vocab_size": 128256,
        "dataset.mock": True,
        "checkpoint.save": f"{JOB_FOLDER}/checkpoints-synthetic",
        "checkpoint.load": f"{JOB_FOLDER}/checkpoints-synthetic",
    },
    "llama3-rope-by-32": {
        "tokenizer.tokenizer_type": "HuggingFaceTokenizer",
        "tokenizer.tokenizer_model": "org/name",
        "dataset.blend": [["/data/it's ${a}\\", f"{LAUNCH_FOLDER}/web, 2"], [3, 1]],
        "checkpoint.save": f"{JOB_FOLDER}/checkpoints",
    },
    "qkv-bias": {
        "tokenizer.tokenizer_type": "HuggingFaceTokenizer",
        "tokenizer.tokenizer_model": f"{LAUNCH_FOLDER}/./tokenizer",
        "dataset.path_to_cache": f"{LAUNCH_FOLDER}/cache",
    },
    "squared-relu": {
        "tokenizer.tokenizer_type": "SentencePieceTokenizer",
        "tokenizer.tokenizer_model": f"{LAUNCH_FOLDER}/sp.model",
        "dataset.blend": [["/data/it's ${a}\\"], None],
    },
    "geglu": {
        "tokenizer.tokenizer_type": "BertWordPieceLowerCase",
        "tokenizer.vocab_file": f"{LAUNCH_FOLDER}/vocab.txt",
    },
    "alternating-windows": {"validation.eval_iters": 0},
    "moe-fp8": {"checkpoint.save": f"{LAUNCH_FOLDER}/my runs"},
    "moe-shared-expert": {"checkpoint.save": None},
}


@pytest.mark.parametrize("model", DATA_AND_FOLDERS)
def test_data_tokenizers_and_folders_arrive(replies, model):
    expected, config = DATA_AND_FOLDERS[model], replies[f"{model}-zero1"]["config"]
    assert {key: config[key] for key in expected} == expected


def test_the_model_may_use_only_the_planned_attention_kernel(jobs, replies):
    for model, kernel in {"llama3": "fused", "window": "flash", "linear-rope": "unfused"}.items():
        assert replies[f"{model}-zero1"]["attention"] == [kernel]
    for name in jobs:
        assert replies[name]["attention"] in (["flash"], ["fused"], ["unfused"]), name
