"""`configure gpus=[64,128] gpu=[h100,b200]`: one job on several clusters, side by side."""

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from configurator.cli.arguments import Arguments, Setting
from configurator.cli.compose import compose
from configurator.cli.file_headers import typed_command
from configurator.cli.folders import DEFAULT_PARENT, claim_name, folder_name
from configurator.cli.job_settings import JobSettings, job_of
from configurator.cli.overrides import COMPARED
from configurator.cli.verbs.plan import write_plan
from configurator.errors import InputError, NoPlanError, shown
from configurator.files.tables import csv_text, json_text
from configurator.files.writing import check_writable, write_folder
from configurator.planning.attempts import attempt
from configurator.planning.planner import within_budget
from configurator.planning.scaling import ScalingPoint, point_of, with_efficiencies
from configurator.report import REPORT_NAME
from configurator.report.plan_data import WrittenPlan
from configurator.report.scaling import Scaling, print_scaling, scaling_document, scaling_rows

TABLE_NAME = "scaling.csv"
MAX_ROWS = 200


def _items(setting: Setting) -> list[Setting]:
    texts = [text.strip() for text in setting.value.removeprefix("[").removesuffix("]").split(",")]
    if not (all(texts) and setting.value.endswith("]")):
        raise InputError(f"{shown(setting)} must be a list of values, such as gpus=[64,128].")
    return [setting._replace(value=text) for text in texts]


def _rows_settings(settings: Sequence[Setting]) -> list[list[Setting]]:
    """Pair every GPU with every count. A list of prices follows the list of GPUs or clusters."""
    lists = {x.path: _items(x) for x in settings if x.path in (*COMPARED, "price") and x.is_list}
    prices = lists.pop("price", None)
    priced = next((lists[path] for path in ("cluster", "gpu") if path in lists), [])
    if prices and len(prices) != len(priced):
        raise InputError(
            f"price has {len(prices)} values. Give one, or one for each GPU of a list gpu=[...]."
        )
    columns = [list(dict.fromkeys(lists[path])) for path in COMPARED if path in lists]
    rows = list(itertools.islice(itertools.product(*columns), MAX_ROWS + 1))
    if len(rows) > MAX_ROWS:
        raise InputError(f"The lists give more than the limit of {MAX_ROWS} clusters to compare.")

    def with_values(row: Sequence[Setting]) -> list[Setting]:
        own = {x.path: x for x in (*row, *([prices[priced.index(row[0])]] if prices else ()))}
        return [own.get(x.path, x) for x in settings]

    return list(map(with_values, rows))


def _jobs(arguments: Arguments) -> Iterator[JobSettings]:
    """Yield each job. Hydra takes longer than planning, so it composes once for each GPU."""
    composed: dict[tuple[Setting, ...], DictConfig] = {}
    for settings in _rows_settings(arguments.settings):
        count = next((x.text for x in settings if x.path == "cluster.gpus"), "")
        hardware = tuple(x for x in settings if x.path != "cluster.gpus")
        if hardware in composed and re.fullmatch("[1-9][0-9]{0,5}", count):
            composed[hardware].gpus = int(count)
            HydraConfig.instance().set_config(composed[hardware])
        else:
            composed[hardware] = compose(settings, arguments.places)
        job = job_of(composed[hardware], settings, arguments.places)
        has_top = "top" in job.values.own_paths  # only the winners are shown
        yield job if has_top else replace(job, request=replace(job.request, top=1))


def _planned(
    job: JobSettings, parent: Path, taken: set[str]
) -> tuple[ScalingPoint, WrittenPlan | None]:
    try:
        request = within_budget(job.request)
    except NoPlanError as error:
        return ScalingPoint(job.request.cluster, None, problem=str(error).splitlines()[0]), None
    search, plan = attempt(request)
    point = point_of(request, search, plan, job.output.price)
    if plan is None:
        return point, None
    stem = f"{request.cluster.gpus}x{folder_name(request.cluster.gpu.name)}"
    name = claim_name(stem, taken)
    plain = replace(job.output, report=False)
    return point, write_plan(replace(job, request=request, output=plain), plan, parent / name)


def run(arguments: Arguments) -> int:
    jobs = list(_jobs(arguments))
    output, taken = jobs[0].output, set[str]()
    parent = output.folder or DEFAULT_PARENT / "scaling"
    check_writable(parent, [TABLE_NAME, *output.page_names], overwrite=output.overwrite)
    points, plans = zip(*(_planned(job, parent, taken) for job in jobs), strict=True)
    scaling = Scaling(with_efficiencies(points), plans)
    if not any(plans):
        raise NoPlanError("\n".join(scaling.notes))
    files = {TABLE_NAME: csv_text(scaling_rows(scaling))}
    if output.report:
        from configurator.report.pages import scaling_page  # slow to import

        files[REPORT_NAME] = scaling_page(scaling.points, typed_command(arguments))
    write_folder(parent, files, overwrite=output.overwrite, keep_others=True)
    if output.format == "table":
        print_scaling(scaling)
        print(f"Wrote {', '.join(files)} and a folder for each plan to {parent}")
    else:
        is_json = output.format == "json"
        sys.stdout.write(json_text(scaling_document(scaling)) if is_json else files[TABLE_NAME])
        for note in scaling.notes:
            print(note, file=sys.stderr)
    return 0 if any(not point.problem for point in points) else 1
