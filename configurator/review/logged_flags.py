"""The arguments block of a log, as the flags that lead to it."""

import re
from collections.abc import Mapping
from typing import Any

from configurator.megatron.known_flags import Known, dest_of, known_flags
from configurator.megatron.releases import OLDEST
from configurator.review.features import GRAPH_SCOPES
from configurator.review.flags import Values
from configurator.review.hybrids import OLD_PATTERN, PATTERN
from configurator.review.layer_lists import LIST_FLAGS

# Megatron prints its arguments after it has derived these from others.
_DERIVED = (
    "--no-align-param-gather",
    "--no-async-tensor-model-parallel-allreduce",
    "--no-check-for-nan-in-loss-and-grad",
    "--local-rank",
    "--inprocess-active-world-size",
    "--high-priority-stream-groups",
    "--use-dist-ckpt",
    "--use-mcore-models",
    "--exit-signal",
    "--tensor-parallel-num-sequence-shards",
    "--enable-chunked-prefill",
    "--disable-chunked-prefill",
)
_NOT_OF_TRAINING = ("--inference-", "--rl-", "--grpo-", "--langrl-", "--dino-")
_OLD_DESTS = {"--recompute-method": "activations_checkpoint_method"}
_DTYPES = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16"}
_DTYPES |= {"torch.uint8": "fp8"}
_OF_FORKS = ("deepspeed", "retro_add_retriever")


def _text(value: Any) -> str:
    text = str(value)
    return _DTYPES.get(text, text.removeprefix("AttnBackend."))


def _values(known: Known, value: Any) -> Values | None:
    """Return the values of the flag that leads to a logged value, or None if it was left out."""
    if known.takes == "0":
        return () if value is known.stores and str(value) != known.default else None
    if known.flag in GRAPH_SCOPES:  # printed as a list of enums: [<CudaGraphScope.attn: 2>]
        value = re.findall(r"\b[a-z_]+\b", str(value)) if value else None
    words = tuple(map(_text, value if isinstance(value, list | tuple) else [value]))
    if known.flag in LIST_FLAGS:
        words = (str(value).replace(" ", ""),)
    elif known.takes == "1" and len(words) > 1:
        words = (",".join(words) if known.flag == "--window-size" else str(value),)
    spelled = " ".join(words)
    is_default = spelled.removesuffix(".0") == known.default.removesuffix(".0")
    return None if value is None or not spelled or is_default else words


def logged_flags(logged: Mapping[str, Any], release: str) -> dict[str, Values]:
    """Return the flags that were given, leaving out those that follow from others."""
    given: dict[str, Values] = {}
    has_muon = "muon" in str(logged.get("optimizer"))
    unused = _NOT_OF_TRAINING if has_muon else (*_NOT_OF_TRAINING, "--muon-")
    for known in dict.fromkeys(known_flags(release).values()):
        # Earlier releases named some arguments after their flags.
        names = (known.dest, dest_of(known.flag), _OLD_DESTS.get(known.flag))
        name = next((name for name in names if name in logged), None)
        if name and known.flag not in _DERIVED and not known.flag.startswith(unused):
            values = _values(known, logged[name])
            given |= {} if values is None else {known.flag: values}
    is_t5 = logged.get("decoder_seq_length") is not None
    vpp = logged.get("virtual_pipeline_model_parallel_size")
    follows = {
        "--num-layers": is_t5 and "--encoder-num-layers" in given,
        "--seq-length": is_t5 and "--encoder-seq-length" in given,
        "--encoder-num-layers": not is_t5,
        "--encoder-seq-length": not is_t5,
        "--no-overlap-p2p-communication": not vpp,
        "--no-rope-fusion": logged.get("position_embedding_type") != "rope",
        "--no-bias-gelu-fusion": logged.get("add_bias_linear") is False,
        "--dataloader-type": logged.get("dataloader_type") == "single",
        "--expert-tensor-parallel-size": not logged.get("num_experts"),
        "--te-rng-tracker": logged.get("cuda_graph_impl", "none") != "none",
        "--async-strategy": not logged.get("async_save"),
        "--megatron-fsdp-grad-comm-dtype": logged.get("grad_reduce_in_bf16"),
        **{
            f"--eval-{size}-batch-size": logged.get(f"eval_{size}_batch_size")
            == logged.get(f"{size}_batch_size")
            for size in ("global", "micro")
        },
        OLD_PATTERN: PATTERN in given,
        "--global-batch-size": "--step-batch-size-schedule" in given,
        "--train-iters": "--train-samples" in given,
        **dict.fromkeys(
            ("--start-weight-decay", "--end-weight-decay"), "--weight-decay-incr-style" not in given
        ),
    }
    given = {flag: values for flag, values in given.items() if not follows.get(flag)}
    is_from_before = release == OLDEST and "use_legacy_models" not in logged
    if is_from_before and not logged.get("use_mcore_models"):
        given["--use-legacy-models"] = ()  # it ran before megatron-core became the default
        given.setdefault("--transformer-impl", (logged.get("transformer_impl", "local"),))
    if "--recompute-method" in given and "recompute_granularity" not in logged:
        given["--recompute-granularity"] = ("full",)
        given["--recompute-num-layers"] = (str(logged.get("activations_checkpoint_num_layers", 1)),)
    if logged.get("recompute_granularity") == "selective":
        given.pop("--recompute-num-layers", None)
    return given | {f"--{name.replace('_', '-')}": () for name in _OF_FORKS if logged.get(name)}
