"""What the user asked for, and the recipe that it stands for once defaults are filled in."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from configurator.cost.calibration import Calibration, shipped_calibration
from configurator.engines import (
    engine_of_model,
    has_more_layouts_later,
    on_oldest_release,
    without_foreign_speed_ups,
)
from configurator.errors import InputError, shown
from configurator.fields import FieldError, patched
from configurator.files.reading import path_exists
from configurator.launchers import require_expressible
from configurator.layouts.columns import encoded
from configurator.layouts.pins import Pins
from configurator.layouts.space import FEATURE_AXES
from configurator.megatron.releases import AUTO, NEWEST, OLDEST, releases_from
from configurator.planning import law_defaults
from configurator.planning.as_launched import data_refusals, init_refusals, start_warnings
from configurator.planning.batches import customary_batches, law_batches
from configurator.planning.branch_layouts import branch_warnings, search_for
from configurator.planning.context_length import with_room_for_seq
from configurator.planning.ranking import DEFAULT_TOP, Candidate, Plan, ranked
from configurator.planning.schedules import schedule_notes
from configurator.planning.search import Search
from configurator.recipes import finetuning
from configurator.recipes.catalog import FAMILIES
from configurator.recipes.family import Family, Preset
from configurator.recipes.hardware import cluster_with
from configurator.recipes.kernels import with_good_practice, with_only_own_kernels
from configurator.recipes.schema import (
    MAX_BATCH,
    QUANTIZED_PRECISIONS,
    Cluster,
    Launch,
    Layout,
    Model,
    Recipe,
    Training,
)
from configurator.recipes.training import CHAT_MODES
from configurator.sizing import step_law
from configurator.sizing.budget import estimate_training_time
from configurator.sizing.counts import active_parameters, parameters
from configurator.sizing.selection import COUNTS, SCALING, select_model

MAX_DAYS = 10**5
SIZINGS = tuple(COUNTS)  # the first is the default
_BEYOND_OUR_TRAINER = {"precision": QUANTIZED_PRECISIONS, "optimizer_state_precision": ("bf16",)}


@dataclass(frozen=True)
class Request:
    """`model`, `training` and `launch` hold only the fields that the user set."""

    base: Family | Preset | Recipe
    cluster: Cluster
    size_billions: float | None = None
    sizing: str = SIZINGS[0]
    tokens_per_parameter: float | None = None  # in place of `training["tokens"]`
    size_is_typed: bool = True  # false where `days` decided it
    gpus_are_open: bool = False  # then `days` decides them, where the size is fixed
    days: float | None = None
    tflops: float | None = None
    model: Mapping[str, Any] = field(default_factory=dict)
    training: Mapping[str, Any] = field(default_factory=dict)
    fp8_recipe: str | None = None  # "auto": the GPU's usual one, also for a stored recipe
    renews_kernels: bool = False  # a stored recipe takes a new plan's, where it leaves them open
    launch: Mapping[str, Any] = field(default_factory=dict)
    pins: Pins = field(default_factory=dict)
    top: int = DEFAULT_TOP
    calibration: Calibration = field(default_factory=shipped_calibration)
    notes: tuple[str, ...] = ()
    weights: str | None = None  # a folder that came with the model, for fine-tuning to start from
    carried_args: tuple[str, ...] = ()  # of a script; `extra_args=` can only add to them

    @property
    def starts_finetuning(self) -> bool:
        """Whether a fine-tuning mode's defaults apply. A stored recipe of that mode has its own."""
        stored = self.base.training.mode if isinstance(self.base, Recipe) else None
        return self.training.get("mode") in finetuning.MODES and self.training["mode"] != stored

    @property
    def keeps_stored_training(self) -> bool:
        return isinstance(self.base, Recipe) and not self.starts_finetuning

    @property
    def batch_is_fixed(self) -> bool:
        return "gbs" in self.training or self.keeps_stored_training

    @property
    def least_mbs(self) -> int:
        return int(min(self.pins.get("mbs", (1,))))

    @property
    def tokens_are_typed(self) -> bool:
        return "tokens" in self.training or self.tokens_per_parameter is not None

    @property
    def implies_megatron_lm(self) -> str | None:
        """The setting that only Megatron-LM takes, if the engine was left open."""
        return self.beyond_our_trainer if self.engine_is_open else None

    @property
    def beyond_our_trainer(self) -> str | None:
        """The first setting that engine=megatron-core does not run."""
        settings = [f"zero={zero}" for zero in self.pins.get("zero", ()) if zero > 1]
        settings += ["cuda_graphs=true" for graphs in self.pins.get("cuda_graphs", ()) if graphs]
        settings += [key for key in ("megatron_path", "extra_args") if self.launch.get(key)]
        settings += [
            f"{key}={self.training[key]}"
            for key, values in _BEYOND_OUR_TRAINER.items()
            if self.training.get(key) in values
        ]
        return next(iter(settings), None)

    @property
    def engine(self) -> str:
        usual = self.base.launch.engine if isinstance(self.base, Recipe) else Launch.engine
        if self.training.get("mode") == "lora":
            usual = "bridge"
        elif self.implies_megatron_lm:
            usual = self.nvidia_engine
        return str(self.launch.get("engine", usual))

    @property
    def nvidia_engine(self) -> str:
        """The engine for what our trainer does not run. Megatron-LM reads no conversations."""
        stored = self.base.training.mode if isinstance(self.base, Recipe) else None
        return "bridge" if self.training.get("mode", stored) in CHAT_MODES else "megatron-lm"

    @property
    def engine_is_open(self) -> bool:
        return "engine" not in self.launch and not isinstance(self.base, Recipe)

    @property
    def release_is_open(self) -> bool:
        usual = None if isinstance(self.base, Recipe) else AUTO
        return bool(self.launch.get("megatron", usual) == AUTO)

    @property
    def pins_features(self) -> bool:
        """Whether a pin asks for one of the features whose rules depend on the release."""
        return any(encoded(axis, x) for axis in FEATURE_AXES for x in self.pins.get(axis, ()))

    @property
    def size_setting(self) -> str:
        return f"size={self.size_billions:.13g}"

    @property
    def size_is_open(self) -> bool:
        has_shape = self.size_billions or {"layers", "hidden"} <= self.model.keys()
        return isinstance(self.base, Family) and not has_shape

    def search(self, recipe: Recipe) -> Search:
        return search_for(recipe, self.pins, self.calibration.constants, self.base)

    def has_layout(self, recipe: Recipe) -> bool:
        """Return whether any layout is legal. Most jobs have a plain one, which is quick to see."""
        plain = replace(self, pins={"cp": (1,), "etp": (1,), "mbs": (1,), **self.pins})
        is_quick = not recipe.launch.extra_args  # whose own pins those would hide
        return (is_quick and plain.search(recipe).any_legal()) or self.search(recipe).any_legal()

    def with_training(self, **changes: Any) -> "Request":
        ratio = None if "tokens" in changes else self.tokens_per_parameter
        return replace(self, training={**self.training, **changes}, tokens_per_parameter=ratio)

    def with_release(self, release: str) -> "Request":
        return replace(self, launch={**self.launch, "megatron": release})

    def with_engine(self, engine: str) -> "Request":
        return replace(self, launch={**self.launch, "engine": engine})

    def with_libraries(self, *libraries: str) -> "Request":
        return replace(self, cluster=replace(self.cluster, libraries=libraries))

    def with_gpus(self, gpus: int) -> "Request":
        cluster = cluster_with({"gpus": gpus}, self.cluster)
        return replace(self, cluster=cluster, gpus_are_open=False)


def with_launch(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """Apply launch keys. `megatron=auto` becomes the oldest release that can run the job."""
    is_auto = changes.get("megatron") == AUTO
    changes = {**changes, "megatron": OLDEST} if is_auto else changes
    engine = recipe.launch.engine
    recipe = replace(recipe, launch=patched(recipe.launch, changes, "launch"))
    if recipe.launch.engine != engine and recipe.layout != Layout():
        recipe = without_foreign_speed_ups(recipe)
    return on_oldest_release(recipe) if is_auto else recipe


def attempt(request: Request) -> tuple[Search, Plan | None]:
    """Plan the request as it stands. The search can tell why there is no plan.

    An open release moves on to the first that has a layout for it which no later one refuses.
    """
    search, plan = _attempt(request)
    if not _release_may_move(request, search.recipe):
        return search, plan
    if plan is None:
        later = releases_from(search.recipe.launch.megatron)[1:]
        search, plan = _attempt(request.with_release(NEWEST))
        if plan is None:
            return search, None
        search, plan = next(x for x in (_attempt(request.with_release(n)) for n in later) if x[1])
    assert plan is not None
    lasting = on_oldest_release(plan.best.recipe).launch.megatron
    if lasting == search.recipe.launch.megatron:
        return search, plan
    return _attempt(request.with_release(lasting))


def _release_may_move(request: Request, recipe: Recipe) -> bool:
    if not request.release_is_open or recipe.launch.megatron == NEWEST:
        return False
    return request.pins_features or has_more_layouts_later(recipe)


def recipe_as_planned(request: Request) -> Recipe:
    """Return the recipe without a layout, on the release that planning would take."""
    recipe = resolve(request)[0]
    if _release_may_move(request, recipe):
        search, plan = attempt(replace(request, top=1))
        return search.recipe if plan else recipe
    return recipe


def faster_plan(request: Request, rival: Candidate, speedup: float) -> Plan | None:
    """Return the request's plan if it is that much faster than `rival`. A no is much quicker."""
    recipe = resolve(request)[0]
    if request.release_is_open and recipe.launch.megatron != rival.recipe.launch.megatron:
        plan = attempt(request)[1]  # whose release may have to move as well
    else:
        seconds = recipe.training.gbs * recipe.training.seq / (speedup * rival.tokens_per_second)
        plan = ranked(request.search(recipe), request.top, request.calibration, seconds)
    is_faster = plan and plan.best.tokens_per_second > speedup * rival.tokens_per_second
    return plan if is_faster else None


def _attempt(request: Request) -> tuple[Search, Plan | None]:
    recipe, notes = resolve(request)
    search = request.search(recipe)
    plan = ranked(search, request.top, request.calibration)
    if plan is None:
        return search, None
    best = plan.best.recipe
    notes += (*start_warnings(best), *branch_warnings(best, request.base))
    return search, replace(plan, notes=notes)


def stated_rate_days(request: Request, recipe: Recipe) -> float | None:
    """Days by the rule of thumb, if a rate was stated. With experts, active parameters count."""
    if request.tflops is None:
        return None
    model = recipe.model
    active_share = active_parameters(model) / parameters(model)
    total = None if request.sizing == SCALING else request.size_billions
    billions = (total or parameters(model) / 1e9) * active_share
    family = model.family if model.family in FAMILIES else "gpt3"
    tokens_billions = recipe.training.own_tokens / 1e9
    return estimate_training_time(
        billions, recipe.cluster.gpus, request.tflops, tokens_billions, family
    )


def days_if_late(request: Request, plan: Plan) -> float | None:
    """The days that a plan takes, if they are more than the request allows."""
    days = stated_rate_days(request, plan.best.recipe) or plan.best.days
    return days if request.days and request.size_is_typed and days > request.days else None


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
            f"gbs is {gbs}, which keeps the customary tokens a step at seq={training.seq}."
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
            f"The default global batch moves from {training.gbs} to gbs={recipe.training.gbs}, "
            f"so that {request.cluster.gpus} GPUs can divide it."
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
    """Give a new job the best defaults. A stored fp8 job keeps its fp8 recipe, as its numerics."""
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
    return request.nvidia_engine, f"{setting or 'On GPUs, this architecture'} is for {name}"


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
