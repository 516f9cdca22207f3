"""Fills in a request's defaults, to give a recipe without a layout."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from configurator.engines import (
    engine_of_model,
    on_oldest_release,
    without_foreign_speed_ups,
)
from configurator.errors import InputError, shown
from configurator.fields import FieldError, patched
from configurator.files.reading import path_exists
from configurator.launchers import require_expressible
from configurator.megatron.releases import AUTO, OLDEST
from configurator.planning import law_defaults
from configurator.planning.batches import customary_batches, law_batches
from configurator.planning.context_length import with_room_for_seq
from configurator.planning.launch_estimate import data_refusals, init_refusals
from configurator.planning.request import Request
from configurator.planning.schedules import schedule_notes
from configurator.recipes import finetuning
from configurator.recipes.family import Family
from configurator.recipes.kernels import with_good_practice, with_only_own_kernels
from configurator.recipes.schema import (
    MAX_BATCH,
    Launch,
    Layout,
    Model,
    Recipe,
    Training,
)
from configurator.sizing import step_law
from configurator.sizing.selection import COUNTS, SCALING, select_model


def with_launch(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """Apply launch keys. `megatron=auto` becomes the oldest release that can run the job."""
    is_auto = changes.get("megatron") == AUTO
    changes = {**changes, "megatron": OLDEST} if is_auto else changes
    engine = recipe.launch.engine
    recipe = replace(recipe, launch=patched(recipe.launch, changes, "launch"))
    if recipe.launch.engine != engine and recipe.layout != Layout():
        recipe = without_foreign_speed_ups(recipe)
    return on_oldest_release(recipe) if is_auto else recipe


def resolve(request: Request) -> tuple[Recipe, tuple[str, ...]]:
    """Return the recipe, without a layout yet, and a note for every default that had to move."""
    sized = select_model(request.base, request.size_billions, request.model, request.sizing)
    (model, defaults), sizing_notes = sized
    by_law = _follows_law(request, model)
    notes = [*request.notes, *sizing_notes]
    stored = request.base if isinstance(request.base, Recipe) else None
    launch = {**({} if stored else {"megatron": AUTO}), **request.launch, "engine": request.engine}
    engine_note_at = len(notes)
    if not stored:
        defaults = replace(defaults, precision=request.cluster.gpu.usual_precision)
    if request.starts_finetuning:
        defaults = finetuning.defaults(defaults, request.weights, request.training["mode"])
    elif request.training.get("mode") == "pretrain":
        defaults = replace(defaults, mode="pretrain", lora_rank=None, lora_targets=())
    training = patched(defaults, request.training, "training")
    training = _with_tokenizer_of_init(request, training)
    batch_is_customary = not (request.batch_is_fixed or request.starts_finetuning or by_law)
    if batch_is_customary and training.seq != defaults.seq:
        gbs = min(max(round(defaults.gbs * defaults.seq / training.seq), 1), MAX_BATCH)
        training = replace(training, gbs=gbs)
        notes.append(
            f"With seq={training.seq}, the default batch is gbs={gbs}, which keeps the tokens "
            "per step."
        )
    if defaults.decoder_seq and "decoder_seq" not in request.training:
        # The targets are the corrupted spans, which grow with the input.
        training = replace(
            training, decoder_seq=-(-defaults.decoder_seq * training.seq // defaults.seq)
        )
    known = model if isinstance(request.base, Family) else request.base.model
    model, length_notes = with_room_for_seq(model, training, request.model, known.max_positions)
    notes += length_notes
    if ratio := tokens_ratio(request, model):
        training = _with_tokens_each(training, ratio, COUNTS[request.sizing](model))
    if by_law:
        training = law_defaults.with_law(model, training, request.training)

    def recipe_with(training: Training) -> Recipe:
        if request.starts_finetuning and not request.tokens_are_typed:
            training = replace(training, tokens=defaults.steps * training.gbs * training.seq)
        warmup_is_typed = "warmup_steps" in request.training.get("schedule", ())
        if not (request.keeps_stored_training or warmup_is_typed):
            training = training.with_room_for_warmup()
        recipe = Recipe(
            model=model,
            training=training,
            cluster=request.cluster,
            launch=stored.launch if stored else Launch(),
        )
        return _with_kernels(request, with_launch(recipe, launch))

    recipe, engine_notes = recipe_with(training), []
    if request.engine_is_open:
        engine, why = _open_engine(request, recipe)
        if why:
            engine_notes.append(f"{why}, so this plan has engine={engine}.")
        if engine != launch["engine"]:
            launch["engine"] = engine
            recipe = recipe_with(training)
    notes[engine_note_at:engine_note_at] = [*engine_notes, *_random_start_notes(recipe)]
    require_expressible(recipe)
    zero = min(request.pins.get("zero", (0,)))  # FSDP has checkpoints of its own
    if refusals := init_refusals(replace(recipe, layout=Layout(zero=int(zero)))):
        raise InputError(f"{refusals[0]}. With init=null, the weights start at random.")
    if refusals := data_refusals(recipe):
        raise InputError(f"{refusals[0]}.")
    if not request.batch_is_fixed:
        batches = _batches(request, training, by_law=by_law)
        options = (recipe_with(replace(training, gbs=n)) for n in batches)
        recipe = next((option for option in options if request.has_layout(option)), recipe)
    notes += _law_notes(request, recipe)
    if recipe.training.gbs != training.gbs and not by_law:
        notes.append(
            f"The default global batch was changed from {training.gbs} to "
            f"gbs={recipe.training.gbs}, so that it divides over {request.cluster.gpus} GPUs."
        )
    if recipe.training.schedule != training.schedule:
        notes.append(
            f"The default warm-up is cut to {recipe.training.schedule.warmup_steps} steps, "
            f"a tenth of this run's {recipe.training.steps:,}."
        )
    return recipe, (*notes, *schedule_notes(recipe, stored))


def _with_tokenizer_of_init(request: Request, training: Training) -> Training:
    """Take the chat template from `init`, since a preset names the base model's tokenizer."""
    has_own = isinstance(request.base, Recipe) or request.weights or "tokenizer" in request.training
    init = training.init
    if not (training.is_on_chats and training.data and init) or (has_own and training.tokenizer):
        return training
    if path_exists(init) and not path_exists(f"{init}/tokenizer_config.json"):
        raise InputError(
            f"init={shown(init, 200)} has no tokenizer, and mode={training.mode} needs its chat "
            "template. Set tokenizer= to a Hugging Face name or folder."
        )
    return replace(training, tokenizer=init)


def _random_start_notes(recipe: Recipe) -> list[str]:
    training = recipe.training
    asks_at_launch = training.is_on_chats and recipe.launch.engine == "bridge"
    if training.mode == "pretrain" or training.init or asks_at_launch:
        return []
    return ["No init is given, so the weights start at random. Set init= to fine-tune."]


def _with_kernels(request: Request, recipe: Recipe) -> Recipe:
    """Set the kernels: the best defaults for a new job, and its own for a stored one.

    A stored fp8 job keeps its fp8 recipe, because that affects its numerics.
    """
    typed, precision = request.fp8_recipe, recipe.training.precision
    if typed not in (None, AUTO) and precision != "fp8":
        raise InputError(
            f"fp8_recipe={typed} is for precision=fp8, not {precision}. Add that, or leave it out."
        )
    kernels = with_good_practice(recipe).kernels
    fp8_recipe = kernels.fp8_recipe if typed in (None, AUTO) else typed
    if isinstance(stored := request.base, Recipe):
        own = replace(recipe, kernels=stored.kernels)
        kernels = (with_good_practice(own) if request.renews_kernels else own).kernels
        if typed is None and precision == stored.training.precision:
            fp8_recipe = stored.kernels.fp8_recipe
    return with_only_own_kernels(replace(recipe, kernels=replace(kernels, fp8_recipe=fp8_recipe)))


def _open_engine(request: Request, recipe: Recipe) -> tuple[str, str | None]:
    """Return the engine of a request that names none, and why, unless it is the default."""
    if recipe.training.mode == "lora":
        return "bridge", "Only Megatron-Bridge has LoRA"
    engine, setting = engine_of_model(recipe), request.implies_megatron_lm
    if engine == "bridge":
        return engine, "Only Megatron-Bridge has this model"
    if not (engine or setting):
        return request.engine, None
    name = "Megatron-Bridge" if request.nvidia_engine == "bridge" else "Megatron-LM"
    return request.nvidia_engine, f"{setting or 'On GPUs this architecture'} needs {name}"


def _with_tokens_each(training: Training, ratio: float, count: int) -> Training:
    try:
        return replace(training, tokens=round(ratio * count))
    except FieldError as error:
        raise InputError(f"tokens={ratio:.10g}x, for {count:,} parameters: {error}") from None


def _batches(request: Request, training: Training, *, by_law: bool) -> list[int]:
    gpus, mbs = request.cluster.gpus, request.least_mbs
    if by_law:
        return law_batches(law_defaults.law_sequences(training), gpus, mbs)
    return customary_batches(training.gbs, gpus, mbs)


def _follows_law(request: Request, model: Model) -> bool:
    """Return whether Step Law gives the defaults. A stored recipe has no defaults left to give."""
    if request.sizing != SCALING or isinstance(request.base, Recipe):
        return False
    return request.training.get("mode", "pretrain") == "pretrain" and step_law.applies_to(model)


def _law_notes(request: Request, recipe: Recipe) -> list[str]:
    if _follows_law(request, recipe.model):
        notes = law_defaults.following_notes(recipe, request.training)
        if not request.tokens_are_typed:
            notes.append(
                f"No tokens were given, so tokens={law_defaults.TOKENS_PER_PARAMETER}x, "
                "which is about compute-optimal."
            )
        return notes
    if request.sizing == SCALING:
        return law_defaults.unused_notes(recipe, request.least_mbs)
    if isinstance(request.base, Recipe):
        return []
    return law_defaults.distance_notes(recipe, request.training, request.least_mbs)


def tokens_ratio(request: Request, model: Model) -> float | None:
    """Return the tokens for each parameter, typed or by default, or None if they are a count."""
    if not request.tokens_are_typed and _follows_law(request, model):
        return law_defaults.TOKENS_PER_PARAMETER
    return request.tokens_per_parameter
