"""Seeded command lines over all the flags of a release. Nothing here looks at our own rules."""

import random
import shlex

from configurator.megatron.known_flags import known_flags
from configurator.megatron.releases import at_least, hybrid_spec
from tests.support.real_megatron.checks import checks_of

CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
# A word with = is a variable, gpu= is the GPU, and entry= the script. Every job has 8 GPUs.
GPT = (
    "--num-layers 8 --hidden-size 1024 --num-attention-heads 16 --seq-length 2048 "
    "--max-position-embeddings 2048 --micro-batch-size 2 --global-batch-size 256 --bf16 "
    "--train-iters 5000 --lr 3e-4 --mock-data --tokenizer-type NullTokenizer --vocab-size 49999 "
    "--eval-interval 1000 NVTE_CPU_OFFLOAD_V1=1 NCCL_ALGO=Ring"
)
DENSE = (
    f"{GPT} --swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope "
    "--untie-embeddings-and-output-weights"
)
EXPERTS = "--num-experts 8 --expert-model-parallel-size 2 --moe-grouped-gemm"
MOE = f"{DENSE} {EXPERTS} --moe-token-dispatcher-type alltoall"
SHARDED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
TP = "--tensor-model-parallel-size 2 --sequence-parallel"
PP = "--pipeline-model-parallel-size 2"
NO_DROPOUT = "--hidden-dropout 0 --attention-dropout 0"
VARIANT = "--experimental-attention-variant"
# Values for the flags whose parser does not list any. Other text is a made-up name.
TEXTS = {
    "--cp-comm-type": "p2p a2a all_gather allgather a2a+p2p",
    "--recompute-modules": "core_attn moe_act layernorm mla_up_proj mlp moe shared_experts "
    "gdn_norm_out gdn gdp_in_proj mhc residual_stream shortcut_pre_mlp_layernorm",
    "--offload-modules": "core_attn attn_proj expert_fc1 moe_act attn_norm mlp_norm qkv_linear "
    "fused_group_mlp gdp_qkv shortcut_post_norm",
    **dict.fromkeys(
        ("--cuda-graph-scope", "--cuda-graph-modules"),
        "attn mlp moe moe_router moe_preprocess mamba full full_iteration full_iteration_inference",
    ),
    **dict.fromkeys(
        ("--moe-layer-freq", "--no-rope-freq", "--linear-attention-freq"),
        "1 2 3 4 [0]+[1]*7 [0,1]*4 [0,1]",
    ),
    "--window-attn-skip-freq": "2 4 [0,1]*4",
    "--window-size": "128,0 4095,0",
    "--pipeline-model-parallel-layout": "Et*4|t*4L Ett|tt|tt|ttL Et*8L Et*3|t*4L Et*4|t*4mL",
    **dict.fromkeys(
        ("--hybrid-layer-pattern", "--hybrid-override-pattern"),
        "M*M-M*M- M*M-|M*M- MEM*MEM* M*M-M*M-/*- M*",
    ),
    "--mtp-hybrid-override-pattern": "*- M-",
    "--split": "969,30,1 99,1,0 100",
    "--step-batch-size-schedule": "0:64,1B:128 0:256",
    "--phase-transition-iterations": "100 100,200",
    "--pad-packed-seq-alignment": "max 64 0",
    "--moe-megakernel-backend": "mok other",
    "--moe-megakernel-backend-config": "{}",
    "--gtp-remat-opt-in-modules": "moe_latent_proj other",
    "--csa-compress-ratios": "[0,4]*4",
    "--triton-autotune-block-sizes": "BLOCK_M=64",
    "--onnx-safe": "1",
    "--lazy-mpu-init": "1",
    "--spec": "local",
}
COUNTS = (1, 2, 2, 2, 3, 4, 4, 8, 16, 128, 2048, 4096)
REALS = (0.001, 0.1, 0.5, 0.5, 1.0, 2.0)
GPUS = ("h100",) * 6 + ("b200", "b200", "a100-80gb")
BOUNDARY_SHARE = 0.12  # of numbers: 0 or -1


def bases(release):
    """Return jobs of each kind that the release starts."""
    pattern = "--hybrid-layer-pattern" if at_least(release, "0.17") else "--hybrid-override-pattern"
    hybrid = f"entry=hybrid --spec {' '.join(hybrid_spec(release))} {pattern}"
    scope = "--cuda-graph-modules" if at_least(release, "0.18") else "--cuda-graph-scope"
    latent = f"{MOE} --multi-latent-attention --q-lora-rank 256 --kv-lora-rank 128 --qk-layernorm"
    return [
        GPT,
        f"{DENSE} --save out --save-interval 100".replace("--mock-data", "--data-path corpus"),
        DENSE.replace("--train-iters 5000", "--train-samples 1280000").replace("--bf16", "--fp16"),
        f"{DENSE} {TP} {SHARDED} --group-query-attention --num-query-groups 4",
        f"{DENSE} --context-parallel-size 2 --calculate-per-token-loss",
        f"{DENSE} {PP} --num-virtual-stages-per-pipeline-rank 2 {SHARDED}",
        f"{DENSE} --fp8-format hybrid --use-distributed-optimizer gpu=h100",
        f"{DENSE} --use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params "
        f"--ckpt-format fsdp_dtensor --grad-reduce-in-bf16 {CONNECTIONS}=8",
        f"{DENSE} --use-torch-fsdp2 --no-gradient-accumulation-fusion {CONNECTIONS}=8",
        f"{DENSE} --optimizer muon",
        f"{DENSE} {EXPERTS}",
        f"{MOE} {PP} {TP} --moe-shared-expert-intermediate-size 1024 --recompute-activations",
        f"{MOE} --fp8-format e4m3 --fp8-recipe mxfp8 --fp8-param-gather {SHARDED} gpu=b200",
        f"{MOE} --moe-token-dispatcher-type flex --moe-router-dtype fp32 {NO_DROPOUT} "
        "--overlap-moe-expert-parallel-comm",
        f"{MOE} --cuda-graph-impl transformer_engine {scope} attn {NO_DROPOUT}",
        f"{MOE} --fine-grained-activation-offloading --offload-modules expert_fc1",
        f"{MOE} {VARIANT} gated_delta_net --linear-attention-freq 4",
        f"{latent} --rope-type yarn --mtp-num-layers 1",
        f"{DENSE} {hybrid} M*M-M*M-",
        f"{MOE} {hybrid} MEM*MEM*",
    ]


def _value(chance, known, hints):
    options = known.choices or TEXTS.get(known.flag, "").split()
    if options:
        hinted = [x for x in options if x in hints]
        return chance.choice(hinted if hinted and chance.random() < 0.7 else options)
    if not known.kind:
        return known.default or "name"
    if chance.random() < BOUNDARY_SHARE:
        return chance.choice(("0", "0", "-1"))
    if known.default and float(known.default) > 0 and chance.random() < 0.4:
        number = float(known.default) * chance.choice((0.5, 1, 2))
        return str(max(int(number), 1) if known.kind == "int" else number)
    return str(chance.choice(COUNTS if known.kind == "int" else REALS))


def _spelled(chance, known, hints=()):
    count = int(known.takes) if known.takes.isdigit() else chance.choice((1, 1, 1, 2))
    return shlex.join([known.flag, *(_value(chance, known, hints) for _ in range(count))])


def drawn_jobs(release, seed, count):
    """Return command lines: a base, a few flags of any kind, and those of up to two checks.

    A check's flags are each kept with a chance of 3 in 4, so that it is both passed and failed.
    """
    chance, table = random.Random(f"{release} {seed}"), known_flags(release)
    flags, checks, jobs = sorted(set(table.values())), checks_of(release), bases(release)
    lines = []
    for _ in range(count):
        words = [f"gpu={chance.choice(GPUS)}", chance.choice(jobs)]
        chosen = chance.sample(checks, chance.choice((0, 1, 1, 1, 2)))
        for check in chosen:
            kept = [flag for flag in check.flags if chance.random() < 0.75]
            words += [_spelled(chance, table[flag], check.words) for flag in kept]
        others = chance.randint(0, 3) if chosen else chance.randint(1, 6)
        words += [_spelled(chance, known) for known in chance.sample(flags, others)]
        lines.append(" ".join(words))
    return lines
