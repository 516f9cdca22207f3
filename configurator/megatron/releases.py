"""The releases of Megatron that jobs can be written for."""

import functools

from configurator.recipes.schema import MEGATRON_RELEASES, Model

AUTO = "auto"
RELEASE_VARIABLE = "MEGATRON_RELEASE"  # tells launch.sh the release, in place of the checkout
OLDEST, NEWEST = MEGATRON_RELEASES[0], MEGATRON_RELEASES[-1]
ENTRY_SCRIPTS = {
    "decoder": "pretrain_gpt.py",
    "encoder": "pretrain_bert.py",
    "encoder_decoder": "pretrain_t5.py",
}


@functools.cache
def _numbers(version: str) -> tuple[int, int]:
    major, minor, *_ = version.split(".")
    return int(major), int(minor)


def series(version: str) -> str:
    """Return a version without its patch number: 0.18 for 0.18.2."""
    return "{}.{}".format(*_numbers(version))


def at_least(version: str, first: str) -> bool:
    """Return whether `version` is of the series of `first`, or of a later one."""
    return _numbers(version) >= _numbers(first)


def releases_from(first: str) -> tuple[str, ...]:
    return tuple(release for release in MEGATRON_RELEASES if at_least(release, first))


def releases_before(first: str) -> tuple[str, ...]:
    return tuple(release for release in MEGATRON_RELEASES if not at_least(release, first))


def null_tokenizer_extra_ids(release: str) -> int:
    """Return the entries that NullTokenizer adds to --vocab-size: until 0.18, a document's end."""
    return 0 if at_least(release, "0.18") else 1


def hybrid_name(release: str) -> str:
    """Return the word by which Megatron names the script, the model and the spec of a hybrid."""
    return "hybrid" if at_least(release, "0.18") else "mamba"


def hybrid_spec(release: str) -> list[str]:
    """Return the values of `--spec` for a hybrid, whose script has no default before 0.19."""
    name = hybrid_name(release)
    return [f"megatron.core.models.{name}.{name}_layer_specs", f"{name}_stack_spec"]


def script_of(model: Model, release: str) -> str:
    if model.hybrid_pattern:
        return f"pretrain_{hybrid_name(release)}.py"
    return entry_script(model.architecture, release)


def entry_script(architecture: str, release: str) -> str:
    """Return the path of the script that trains a model, within a checkout of Megatron-LM."""
    script = ENTRY_SCRIPTS[architecture]
    if architecture == "decoder" or not at_least(release, "0.18"):
        return script
    return f"examples/{'bert' if architecture == 'encoder' else 't5'}/{script}"
