"""One micro-batch through the model, to its loss.

Every sequence counts alike, however many of its tokens are masked; in conversations, every token of
an answer does. So the loss of a step does not depend on how its batch is divided.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from torch.nn import functional

from configurator.recipes.schema import Recipe
from configurator.train import pack_fixes
from configurator.train.attention import own_tokens
from configurator.train.packs import Batch as Batch
from configurator.train.packs import Packs

Result = tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]


def _mean_loss(token_losses: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    mask = mask.float()
    return ((token_losses.float() * mask).sum(dim=1) / mask.sum(dim=1).clamp(min=1)).mean()


def _result(loss: torch.Tensor) -> Result:
    # The schedule divides in place, by this count and by the number of micro-batches.
    return loss, torch.ones((), dtype=torch.int), {"loss": loss.detach().clone()}


def take_mtp_losses() -> list[float]:
    """Return each prediction layer's loss, summed over the micro-batches since the last call.

    The list is empty on a rank that does not compute them.
    """
    tracker = MTPLossLoggingHelper.tracker
    sums = tracker.get("loss_values", tracker.get("values"))  # renamed in 0.19
    tracker.clear()
    return [] if sums is None else sums.tolist()


class Objective:
    """The `forward_step_func` of Megatron's schedules."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self._model, self._device = recipe.model, device

    def __call__(
        self, batches: Iterator[Batch | Packs], chunk: Any, return_schedule_plan: bool = False
    ) -> tuple[Any, Callable[[Any], Result]]:
        """Return the chunk's output, or under `ep_overlap` a plan that the schedule will run."""
        batch = next(batches)
        run = chunk.build_schedule_plan if return_schedule_plan else chunk
        if isinstance(batch, Packs):
            return self._on_packs(batch, run)
        pack_fixes.begin_forward(None)
        architecture = self._model.architecture
        if architecture == "decoder":
            positions = torch.arange(batch["tokens"].shape[1], device=self._device)
            batch = {**batch, "positions": positions.expand_as(batch["tokens"])}
            batch = {name: own_tokens(values) for name, values in batch.items()}
            # Megatron adds the gradient of the prediction layers' loss by itself.
            mask = {"loss_mask": batch["loss_mask"].float()} if self._model.mtp_layers else {}
            output = run(batch["tokens"], batch["positions"], None, labels=batch["labels"], **mask)
        elif architecture == "encoder":
            types = batch["types"] if self._model.sentence_head else None
            output = chunk(
                batch["tokens"],
                batch["padding_mask"],
                tokentype_ids=types,
                lm_labels=batch["labels"],
            )
        else:
            tokens = batch["tokens"], batch["decoder_tokens"]
            # As Transformer Engine takes them: true hides a token, and cross attention has a pair.
            # The decoder's padding comes last, where no real token can see it.
            padding = (batch["padding_mask"] == 0)[:, None, None]
            pair = (batch["decoder_padding_mask"] == 0)[:, None, None], padding
            output = chunk(*tokens, padding, None, pair, lm_labels=batch["labels"])

        def to_loss(output: Any) -> Result:
            token_losses, sentence_logits = output if architecture == "encoder" else (output, None)
            loss = _mean_loss(token_losses, batch["loss_mask"])
            if sentence_logits is not None:
                loss = loss + functional.cross_entropy(sentence_logits.float(), batch["is_random"])
            return _result(loss)

        return output, to_loss

    def _on_packs(self, packs: Packs, run: Any) -> tuple[Any, Callable[[Any], Result]]:
        pack_fixes.begin_forward(packs.members)
        output = run(
            packs.tokens,
            packs.positions,
            None,
            labels=packs.labels,
            packed_seq_params=packs.boundaries,
            **({"loss_mask": packs.loss_weights} if self._model.mtp_layers else {}),
        )
        return output, lambda losses: _result((losses.float() * packs.loss_weights).sum())
