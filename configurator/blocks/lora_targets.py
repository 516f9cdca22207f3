"""Which GEMMs of a model LoRA can adapt, and which ones a recipe adapts."""

from configurator.blocks.ops import Execution, Linear
from configurator.blocks.stack import stack_of
from configurator.recipes.lora import DEFAULT_TARGETS, FFN_PATTERNS, KNOWN_TARGETS, OUTPUT_TARGETS
from configurator.recipes.schema import Model, Training


def _linears(model: Model) -> list[Linear]:
    return [op for block in stack_of(model).layer_blocks for op in block.linears]


def unmergeable_targets(model: Model) -> tuple[str, ...]:
    """Return the GEMMs that Bridge builds as one module with the norm after them.

    It adds the adapter's output after that norm, so no merged weight computes what was trained.
    """
    return OUTPUT_TARGETS if model.norm_placement == "both" else ()


def target_choices(model: Model) -> tuple[str, ...]:
    """Return every target of the model: the plain names, then those of one kind of FFN."""
    names = dict.fromkeys(op.name for op in _linears(model))
    parts = [name.rpartition(".") for name in names]
    usable = {last for _, _, last in parts} - set(unmergeable_targets(model))
    of_ffns = [f"{ffn}.{last}" for ffn, _, last in parts if ffn in FFN_PATTERNS and last in usable]
    return (*(name for name in KNOWN_TARGETS if name in usable), *of_ffns)


def targets_of(model: Model, training: Training) -> tuple[str, ...]:
    """Return the recipe's own targets, or else the usual ones that the model has."""
    if not training.lora_rank:
        return ()
    usual = (name for name in target_choices(model) if name in DEFAULT_TARGETS)
    return tuple(dict.fromkeys(training.lora_targets or usual))


def with_adapters(how: Execution, model: Model, training: Training) -> Execution:
    """Return `how` with the recipe's LoRA, if it has any."""
    if not training.lora_rank:
        return how
    targets = targets_of(model, training)
    return how._replace(lora_rank=training.lora_rank, lora_targets=targets, splits_adapters=True)


def adapted_linears(model: Model, training: Training) -> list[Linear]:
    """Return the frozen GEMMs that get an adapter."""
    if not training.lora_rank:
        return []
    how = with_adapters(Execution(), model, training)
    return [op for op in _linears(model) if how.adapts(op.name)]
