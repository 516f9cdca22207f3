"""Small scripts of today's architectures, as someone else would write them."""

import functools
import shlex

from configurator.errors import ConfiguratorError
from configurator.review.imported import Script, import_job
from configurator.shell.launch_line import Launched
from tests.support.real_megatron.jobs import job

ENV = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
TP = "--sequence-parallel --tensor-model-parallel-size"
PP, CP = "--pipeline-model-parallel-size", "--context-parallel-size"
LAYOUT, VARIANT = "--pipeline-model-parallel-layout", "--experimental-attention-variant"
PLAIN = (
    "--num-layers 4 --hidden-size 256 --num-attention-heads 8 --ffn-hidden-size 512 --bf16 "
    "--seq-length 256 --max-position-embeddings 256 --micro-batch-size 1 --global-batch-size 64 "
    "--eval-interval 1000 "
    "--train-iters 100 --lr 3e-4 --mock-data --tokenizer-type NullTokenizer --vocab-size 1000 "
    "--padded-vocab-size 1024 --normalization RMSNorm --untie-embeddings-and-output-weights "
    "--hidden-dropout 0 --attention-dropout 0 --position-embedding-type rope"
)
DENSE = f"{PLAIN} --swiglu --disable-bias-linear"
EXPERTS = "--num-experts 4 --moe-ffn-hidden-size 128 --moe-token-dispatcher-type alltoall"
LATENT = "--multi-latent-attention --q-lora-rank 64 --kv-lora-rank 32 --qk-layernorm"
DEEPSEEK = (
    f"{DENSE} {LATENT} {EXPERTS} --moe-layer-freq '([0]*1+[1]*3)' --moe-router-score-function "
    "sigmoid --moe-router-enable-expert-bias --moe-shared-expert-intermediate-size 128"
)
INDEXER = (
    f"{VARIANT} dsa --dsa-indexer-n-heads 4 --dsa-indexer-head-dim 128 --dsa-indexer-topk 32 "
    "--no-rope-fusion"
)
GPT_OSS = (
    f"{PLAIN} {EXPERTS} --softmax-type learnable --quick-geglu --glu-linear-offset 1 "
    "--activation-func-clamp-value 7 --window-size 127,0 --window-attn-skip-freq 2 "
    "--expert-tensor-parallel-size 1 --expert-model-parallel-size 2 --no-bias-dropout-fusion"
)
DELTA_NET = (
    f"{DENSE} {VARIANT} gated_delta_net --linear-attention-freq 2 --linear-num-key-heads 2 "
    "--linear-num-value-heads 4 --attention-output-gate --apply-layernorm-1p"
)
SPEC = "--spec megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec"
PATTERN = "--hybrid-override-pattern"
MAMBA = f"{PLAIN} --disable-bias-linear --squared-relu --mamba-num-groups 2 {SPEC}"
HYBRID = f"{MAMBA} {PATTERN} 'M*M-'"


@functools.cache
def _cluster(gpus):
    return job("gpt3_7b", gpus).cluster


def entry_of(line):
    return "mamba" if "--mamba-" in line else "gpt"


def read(line, release=None, *, gpus=8, entry=None, **keys):
    script = f"pretrain_{entry or entry_of(line)}.py"
    launched = Launched("script", entry_point=script, words=tuple(shlex.split(line)), env=ENV)
    return import_job(Script("job", launched, _cluster(gpus), keys, release=release))


def problems_of(line, release=None, **more):
    try:
        return read(line, release, **more).problems
    except ConfiguratorError as error:
        return [str(error)]
