"""Default settings for finetune, sft and lora, derived from the pretraining settings."""

from dataclasses import replace

from configurator.recipes.lora import USUAL_LORA_RANK
from configurator.recipes.training import CHAT_MODES, Optimizer, Schedule, Training

MODES = ("finetune", *CHAT_MODES)

LR_SHARE = 0.1
LARGEST_BATCH = 64
MOST_STEPS = 1000
WARMUP_SHARE = 0.03

# Megatron-Bridge's recipes for SFT and LoRA (`_sft_common` and `_peft_common`).
CHAT_LR = {"sft": 5e-6, "lora": 1e-4}
CHAT_SEQ = 2048
CHAT_BATCH = 128
CHAT_STEPS_BETWEEN_SAVES = 100  # and between validations
CHAT_OPTIMIZER = Optimizer(beta2=0.98)
CHAT_SCHEDULE = Schedule(warmup_steps=50, decay="cosine", min_lr_fraction=0)


def defaults(pretraining: Training, weights: str | None, mode: str = "finetune") -> Training:
    """Return the default settings of `mode`. `weights` is the model's checkpoint, if it has one."""
    fresh = replace(
        pretraining,
        mode=mode,
        lora_rank=USUAL_LORA_RANK if mode == "lora" else None,
        lora_targets=(),
        init=weights or pretraining.init,
        batch_schedule=(),
        branch=None,
    )
    return _for_chats(fresh) if fresh.is_on_chats else _for_text(fresh)


def _for_text(training: Training) -> Training:
    gbs, steps = min(training.gbs, LARGEST_BATCH), min(training.steps, MOST_STEPS)
    return replace(
        training,
        lr=float(f"{training.lr * LR_SHARE:.12g}"),
        gbs=gbs,
        tokens=steps * gbs * training.seq,
        schedule=replace(
            training.schedule, warmup_steps=round(steps * WARMUP_SHARE), decay_steps=None
        ),
    )


def _for_chats(training: Training) -> Training:
    seq, gbs = min(training.seq, CHAT_SEQ), min(training.gbs, CHAT_BATCH)
    return replace(
        training,
        lr=CHAT_LR[training.mode],
        seq=seq,
        gbs=gbs,
        tokens=min(training.steps, MOST_STEPS) * gbs * seq,
        optimizer=CHAT_OPTIMIZER,
        schedule=CHAT_SCHEDULE,
        # The router's bias belongs to the frozen model, and is not saved with the adapters.
        selection_bias_rate=0 if training.mode == "lora" else training.selection_bias_rate,
        validation=replace(training.validation, every_steps=CHAT_STEPS_BETWEEN_SAVES),
        checkpoints=replace(training.checkpoints, every_steps=CHAT_STEPS_BETWEEN_SAVES),
    )
