"""The steps, timeout and data split of a Megatron-LM or Bridge job."""

from configurator.recipes.schema import Recipe

# The other ranks wait while rank 0 indexes the whole run, and by default only 10 minutes.
TIMEOUT_MINUTES = 120
SHORT_RUN_STEPS = 200  # up to here, as in a trial, every step is logged
# Megatron indexes every sample of the run before its first step, and on its short synthetic
# documents also every 2048 tokens. This many entries take about 3 GB and half a minute.
MAX_SYNTHETIC_INDEX_ENTRIES = 300_000_000
SHORTENED_SYNTHETIC_STEPS = 1000


def steps_to_run(recipe: Recipe) -> int:
    """Return the steps that Megatron indexes the data for. A branch needs its trunk's order."""
    training = recipe.training
    steps = training.trunk_steps
    entries = training.samples_after(steps) * max(training.seq // 2048, 1)
    if not training.data and entries > MAX_SYNTHETIC_INDEX_ENTRIES:
        steps = min(steps, SHORTENED_SYNTHETIC_STEPS)
    return max(steps, training.steps) if training.branch else steps


def data_split(recipe: Recipe) -> tuple[int, int, int]:
    """Return the millionths of the data for training, validation and test."""
    held_out = round(recipe.training.validation.share * 10**6)
    # Megatron needs a test split whenever it validates; it gets a tenth of that size.
    return 10**6 - held_out - held_out // 10, held_out, held_out // 10
