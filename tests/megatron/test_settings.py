"""The table of settings: what it writes for Megatron-LM, it reads back."""

import dataclasses
import random
from dataclasses import replace

import pytest

from configurator import modify_cfg
from configurator.engines import engine_for
from configurator.recipes.hardware import cluster_of
from configurator.recipes.kernels import kernels_of, with_only_own_kernels
from configurator.recipes.layers import layer_kinds
from configurator.recipes.schema import (
    MEGATRON_RELEASES,
    Checkpoints,
    DataSource,
    Kernels,
    Launch,
    Layout,
    Model,
    Optimizer,
    Recipe,
    RopeScaling,
    Schedule,
    Training,
    Validation,
)
from configurator.review.imported import Script, import_job
from configurator.shell.launch_line import Launched
from tests.support.real_megatron import architectures
from tests.support.real_megatron.jobs import arguments_of, legal_layouts

FAMILIES = {"decoder": "gpt3", "encoder": "bert", "encoder_decoder": "t5"}
SCALINGS = (
    RopeScaling(kind="llama3", factor=8, original_positions=8192),
    RopeScaling(kind="llama3", factor=32, original_positions=8192),
    RopeScaling(kind="linear", factor=4),
    RopeScaling(kind="yarn", factor=4, original_positions=512),
    RopeScaling(
        kind="yarn",
        factor=32,
        original_positions=256,
        beta_fast=16,
        beta_slow=2,
        truncate=False,
        attention_factor=1.25,
    ),
)


def decoder_fields(draw, flip):
    fields = {"qk_norm": flip(), "kv_heads": draw(2, 4, 8), "position": draw("learned", "rope")}
    if fields["position"] == "rope":
        fields["rope_theta"], fields["rope_fraction"] = draw(1e4, 5e5), draw(0.5, 1.0)
        fields["rope_scaling"] = draw(None, *SCALINGS)
    if flip():
        fields |= {"sliding_window": draw(64, 100), "full_attention_every": draw(None, 2, 6)}
    if flip():
        top_k, shared = draw(1, 2, 4), draw(0, 512)
        fields |= {"experts": 8, "top_k": top_k, "expert_ffn": draw(256, 768)}
        fields |= {"shared_expert_ffn": shared, "shared_expert_gate": bool(shared) and flip()}
        fields["normalize_top_k"] = top_k > 1 and flip()
    return fields


def random_model(draw, flip):
    """Return a model that spells out what a recipe may also leave to a default."""
    architecture = draw("decoder", "decoder", "decoder", "encoder", "encoder_decoder")
    activation, gated = draw(("gelu", False), ("relu2", False), ("silu", True))
    layers, bias, tied = draw(6, 8, 13), flip(), flip()
    fields = {"kv_heads": 8, "position": "learned", "norm": draw("layernorm", "rmsnorm")}
    if architecture == "decoder":
        fields |= decoder_fields(draw, flip)
    elif architecture == "encoder":
        head = flip()
        fields |= {"norm": "layernorm", "output_bias": True}
        fields |= {"sentence_head": head, "token_types": 2 * head}
    else:
        fields |= {"decoder_layers": layers, "output_bias": tied}
        if flip():
            fields |= {"position": "relative", "relative_buckets": 16, "relative_max_distance": 64}
    return Model(
        name="job",
        family=FAMILIES[architecture],
        architecture=architecture,
        layers=layers,
        hidden=draw(512, 1024),
        heads=8,
        head_dim=draw(64, 128, 256),
        ffn=draw(1536, 4096),
        vocab=32768,
        padded_vocab=32768,
        max_positions=draw(1024, 2048),
        tied=tied,
        activation=activation,
        gated=gated,
        norm_eps=draw(1e-5, 1e-6),
        zero_centered_norm=flip(),
        qkv_bias=bias or flip(),
        attention_out_bias=bias,
        ffn_bias=bias,
        dropout=draw(0.0, 0.1),
        attention_dropout=draw(0.0, 0.2),
        init_std=draw(0.02, 0.006),
        **fields,
    )


def random_training(draw, model, gpu):
    seq, gbs = draw(512, 1024), draw(64, 96)
    precision = draw(*(x for x in ("bf16", "fp16", "fp32", "fp8") if gpu.tflops(x)))
    blend = DataSource(path="web", weight=0.75), DataSource(path="books", weight=0.25)
    data = draw(
        (DataSource(path="web"),), blend, *([()] if model.architecture == "decoder" else [])
    )
    return Training(
        seq=seq,
        decoder_seq=128 if model.decoder_layers else None,
        gbs=gbs,
        lr=draw(3e-4, 1e-3),
        tokens=draw(500, 4000) * gbs * seq,
        precision=precision,
        grad_precision=draw("fp32", "bf16") if precision in ("bf16", "fp8") else "fp32",
        seed=draw(1234, 7),
        optimizer=Optimizer(
            beta1=draw(0.9, 0.8),
            beta2=draw(0.95, 0.999),
            eps=draw(1e-8, 1e-5),
            weight_decay=draw(0.0, 0.1),
            clip_grad=draw(0.0, 1.0),
        ),
        schedule=Schedule(
            warmup_steps=draw(0, 50),
            decay=draw("cosine", "linear", "constant", "inverse-square-root"),
            min_lr_fraction=draw(0.0, 0.1, 0.25),
        ),
        expert_balance_loss=draw(0.01, 0.001) if model.experts else 0.01,
        mask_probability=0.15 if model.architecture == "decoder" else draw(0.15, 0.3),
        tokenizer="org/tokenizer" if data else None,
        data=data,
        data_cache=draw(None, "cache"),
        validation=Validation(
            share=draw(0.01, 0.05), every_steps=draw(100, 1000), batches=draw(5, 10)
        ),
        checkpoints=Checkpoints(
            folder="saved", every_steps=draw(200, 1000), save=draw(True, False)
        ),
    )


def random_kernels(draw, recipe):
    """Return choices that the recipe's layout gives an occasion to show."""
    switches = [
        "fused_activation",
        "fused_bias_dropout",
        "grouped_gemm",
        "fused_permute",
        "dp_overlap",
    ]
    switches += ["tp_overlap"] * ("--tp-comm-overlap" in arguments_of(recipe))
    switches += ["fused_rope"] * ("yarn" not in arguments_of(recipe))
    chosen = Kernels(
        attention=draw(None, "flash"), **{x: draw(None, None, False) for x in switches}
    )
    return with_only_own_kernels(
        replace(recipe, kernels=kernels_of(replace(recipe, kernels=chosen)))
    )


def random_recipe(seed):
    """Return a legal recipe that Megatron-LM runs exactly on its release."""
    rng = random.Random(seed)

    def draw(*options):
        return rng.choice(options)

    while True:
        model, cluster = (
            random_model(draw, lambda: draw(True, False)),
            cluster_of(draw("h100", "v100", "b200"), gpus=16),
        )
        recipe = Recipe(
            model=model,
            training=random_training(draw, model, cluster.gpu),
            cluster=cluster,
            layout=Layout(dp=16),
            launch=Launch(engine="megatron-lm", megatron=draw(*MEGATRON_RELEASES)),
        )
        support = engine_for(recipe).support(recipe)
        layouts = legal_layouts(recipe, mbs=draw(1, 2), zero=draw(0, 1, 1, 2, 3))
        if len(layouts) and not (support.obstacles or support.substitutions):
            axes = layouts.values(rng.randrange(len(layouts)))
            if axes["recompute"] == "full":
                axes["recompute_layers"] = draw(None, 1)
            return random_kernels(draw, modify_cfg(recipe, **axes))


def read_back(recipe):
    command = engine_for(recipe).command(recipe)
    launched = Launched(
        kind="script",
        entry_point=command.entry_point.name.rpartition("/")[2],
        words=tuple(arguments_of(recipe)),
        env=command.env,
    )
    script = Script("job", launched, recipe.cluster, release=recipe.launch.megatron, is_ours=True)
    return import_job(script)


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(0, 300, 50))
def test_recipe_to_flags_to_recipe_is_the_identity(first_seed):
    for seed in range(first_seed, first_seed + 50):
        recipe = random_recipe(seed)
        read = read_back(recipe)
        assert read.problems == [], seed
        assert dataclasses.asdict(read.recipe) == dataclasses.asdict(recipe), seed


@pytest.mark.slow
@pytest.mark.parametrize("kind", architectures.KINDS)
def test_todays_architectures_are_read_back_as_they_were_written(kind):
    jobs = (architectures.random_job(kind, n, x) for n, x in enumerate(MEGATRON_RELEASES * 2))
    for recipe in filter(None, jobs):
        read = read_back(recipe)
        assert read.problems == []
        assert arguments_of(read.recipe) == arguments_of(recipe)
        assert layer_kinds(read.recipe.model) == layer_kinds(recipe.model)
        assert read.recipe.layout == recipe.layout
