"""Signs that a job with Megatron's flags does not train the model that they describe."""

import re
from pathlib import PurePosixPath

from configurator.review.flags import Flags

_MAX_NAME_LENGTH = 200
# Words of a flag's name, or of the path of an entry script.
_SIGNS = {
    "a vision model": (
        r"vlm|vl|vit|vision|visual|llava|neva|mimo|multimodal|mllm|siglip|img|images?|videos?|dino"
    ),
    "an audio model": r"audio|speech|whisper",
    "a diffusion model": r"diffusion|vae|dit",
    "reinforcement learning": (
        r"rl|rlhf|grpo|ppo|rloo|rollouts?|actor|critic|reward|advantage|sglang|vllm"
    ),
    "preference training": r"dpo|kto|orpo|simpo",
    "adapters": r"(?<!kv-)(?<!q-)(?<!o-)(?<!projection-)q?lora|peft|adapters?|prefix-tuning",
    "frozen or pruned layers": r"freeze|frozen|prun\w+|mask-only",
    "distillation": r"distill\w*|teacher|kd",
    "retrieval": r"retro|ict|retriever|biencoder",
    "inference": r"generate|generation|inference|server",
}
# Of those in Megatron's own parser, the ones that show another task. Its GPT script ignores them.
_PARSED_SIGNS = re.compile(r"--(img-[hw]|patch-dim|vision-|dino-|grpo-|rl-|langrl-)")
# Words in the flags by which forks shape a model, or take its shape from elsewhere.
_OF_LAYERS = re.compile(
    r"[-_](experts?|heads?|dim|layers?|ffn|mlp|mamba|gdn|mtp|attention|attn|linear|hidden|window"
    r"|activation|\w*glu|\w*elu|gate|embeddings?|residual|granularity|bridge"
    r"|hf[-_](config|model)|model[-_](name|type|size|config))(?![a-z])"
)
_OF_EXECUTION = re.compile("overlap|fus(ed|ion)|log|offload|recompute|flash|dropout|init|-lr")
_NAMES_A_MODEL = re.compile(r"model[-_](name|type|family)$")
_MEGATRONS_SPECS = ("local", "megatron.")


def _task_of(name: str) -> str | None:
    words = re.sub(r"[\W_]+", "-", name[:_MAX_NAME_LENGTH].lower())
    return next((x for x, sign in _SIGNS.items() if re.search(rf"\b({sign})\b", words)), None)


def other_tasks(flags: Flags, own_script: str) -> dict[str, str]:
    """Return each task that is recognised, with the first flag or the script that shows it.

    `own_script` is the path of an entry script that is not one of Megatron's for language models.
    Flags that a fork declares are no sign.
    """
    signs = [
        flag
        for flag, values in flags.given.items()
        if (flag not in flags.known or (own_script and _PARSED_SIGNS.match(flag)))
        and flag not in flags.fork.flags
        and values not in (("0",), ("false",), ("False",))
    ]
    tasks = {_task_of(flag): flag for flag in reversed(signs)}
    for flag in filter(_NAMES_A_MODEL.search, signs):
        name = " ".join(flags.words(flag))
        tasks[_task_of(name)] = f"{flag} {name}"
    tasks.pop("inference", None)  # training jobs sample text, too
    script = PurePosixPath(own_script)
    if not tasks.keys() - {None}:
        tasks[_task_of(script.stem)] = script.name
        if _task_of(script.parent.name) in ("a vision model", "reinforcement learning"):
            tasks[_task_of(script.parent.name)] = f"{script.parent.name}/{script.name}"
    return {task: sign for task, sign in tasks.items() if task}


def unknown_layer_flags(flags: Flags) -> list[str]:
    """Return the undeclared flags that may give the model layers which we do not see."""
    foreign = (x for x in flags.given if x not in flags.known and len(x) <= _MAX_NAME_LENGTH)
    found = [flag for flag in foreign if _OF_LAYERS.search(flag) and not _OF_EXECUTION.search(flag)]
    if "--spec" in flags and not flags.peek("--spec").startswith(_MEGATRONS_SPECS):
        found.append("--spec")
    return [flag for flag in found if flag not in flags.fork.flags]
