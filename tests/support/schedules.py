"""Schedules for tests: random ones, what each step should do, and what Megatron's classes do."""

import importlib
import math
import random
from types import SimpleNamespace
from unittest import mock

SHAPES = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "minus_sqrt": lambda x: 1 - math.sqrt(x),
    "exponential": lambda x: 2 ** (1 - x) - 1,
}


def expected_steps(training):
    """Return [batch, lr] of every step from the first, from the recipe's stored fields alone."""
    schedule, seq, places = training.schedule, training.seq, [0]
    entries = training.batch_schedule or [(0, training.gbs)]
    branch_step = training.branch and int(training.branch[-7:])
    while (
        len(places) <= branch_step + (schedule.decay_steps or max(branch_step // 9, 1))
        if branch_step
        else places[-1] * seq < training.tokens
    ):
        places.append(places[-1] + max(gbs for start, gbs in entries if start // seq <= places[-1]))
    steps, warm, end = len(places) - 1, places[schedule.warmup_steps], places[-1]
    if branch_step or schedule.decay == "wsd":
        usual = max(min(steps // 10, steps - schedule.warmup_steps), 1)
        start = places[branch_step or steps - (schedule.decay_steps or usual)]
        shape = SHAPES[schedule.decay_shape]
    else:
        start, shape = warm, SHAPES.get(schedule.decay, lambda _: 1)

    def share(place):
        if place < warm:
            return place / warm
        floor = schedule.min_lr_fraction
        return floor + (1 - floor) * shape(max(place - start, 0) / (end - start))

    return [[places[n + 1] - places[n], training.lr * share(places[n])] for n in range(steps)]


def flat(steps):
    return [value for step in steps for value in step]


def random_trainings(count, seed, *, grows=True, unit=8, seq=64):
    """Yield fields of a `Training`. Batches are multiples of `unit`, and start at any token."""
    rng = random.Random(seed)
    for _ in range(count):
        batches = sorted(unit * rng.randint(1, 9) for _ in range(rng.randint(2, 5) if grows else 1))
        starts = sorted(rng.sample(range(1, 40 * unit), len(batches) - 1))
        starts = [0, *(x * seq + rng.randrange(seq) for x in starts)]
        decay = rng.choice(["wsd", "wsd", "wsd", "cosine", "linear", "constant"])
        schedule = {"decay": decay, "warmup_steps": rng.randint(0, 5)}
        schedule["min_lr_fraction"] = rng.choice([0, 0.1])
        branches = decay in ("wsd", "constant") and rng.random() < 0.4
        if decay == "wsd" or branches:
            schedule["decay_steps"] = rng.choice([None, rng.randint(1, 6)])
            schedule["decay_shape"] = rng.choice(list(SHAPES))
        yield {
            "seq": seq,
            "gbs": batches[-1],
            "batch_schedule": [*map(list, zip(starts, batches, strict=True))] if grows else [],
            "tokens": rng.randint(20 * batches[-1] * seq, 40 * batches[-1] * seq),
            "branch": f"/trunk/iter_{rng.randint(5, 14):07}" if branches else None,
            "schedule": schedule,
        }


def idle_optimizer():
    return SimpleNamespace(param_groups=[{}])


def megatron_steps(scheduler, count):
    """Advance Megatron's scheduler and its global calculator as its training loop does."""
    from megatron.core import num_microbatches_calculator as calculator

    samples, steps = 0, []
    for _ in range(count):
        calculator.update_num_microbatches(samples, consistency_check=True)
        batch = calculator.get_current_global_batch_size()
        steps.append([batch, scheduler.optimizer.param_groups[0]["lr"]])
        scheduler.step(batch)
        samples += batch
    return steps


def bridge_steps(config, request):
    """A probe for `ask_bridge`: what Bridge's own start-up makes of the job's schedule."""
    from megatron.bridge.data.loaders import get_train_valid_test_num_samples
    from megatron.bridge.training import initialize, optim
    from megatron.core.num_microbatches_calculator import destroy_num_microbatches_calculator

    destroy_num_microbatches_calculator()
    with mock.patch.multiple(
        initialize, torch_dist_init=mock.DEFAULT, init_rerun_state=mock.Mock()
    ):
        initialize.initialize_megatron(config, allow_no_cuda=True)
    scheduler = optim._get_scheduler(config.optimizer, config.scheduler, idle_optimizer())
    train, checkpoint = config.train, config.checkpoint
    return {
        "steps": megatron_steps(scheduler, train.exit_interval or train.train_iters),
        "train_iters": train.train_iters,
        "samples": get_train_valid_test_num_samples(config)[0],
        "loads": [checkpoint.load, checkpoint.ckpt_step],
    }


def install_in_bridge(config, request):
    """A probe for `ask_bridge` that gives the later requests the fixes that their jobs carry."""
    from configurator.train import batch_fixes, branch_fixes, feature_fixes, megatron_fixes

    importlib.import_module("megatron.bridge.training.initialize")
    feature_fixes.install(megatron_fixes, batch_fixes, branch_fixes)
