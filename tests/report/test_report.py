"""The pages of `report=true`, as Chromium shows them."""

import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import picture
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from configurator import modify_cfg
from configurator.cost.calibration import shipped_calibration
from configurator.errors import ConfiguratorError
from configurator.launchers import support_of
from configurator.planning import explaining
from configurator.planning.ranking import Plan, candidate_of
from configurator.report import REPORT_NAME
from configurator.report.pages import require_plotting, sweep_page, tuning_page
from configurator.report.pages.schedule import Seconds, chunk_seconds, simulate
from configurator.report.pages.schedule_chart import schedule_chart
from configurator.report.plan_data import WrittenPlan
from configurator.report.tuning import NO_LOG, Tuning
from configurator.tune.loop import Tried
from configurator.tune.records import CRASH, OK, Metric, Option, Result
from tests.cost.test_step_time import simulated_layer_times
from tests.support.jobs import recipe_for

pytestmark = pytest.mark.slow

HOSTILE = "</title></svg><img src=x onerror=alert(1)>\"'&amp; $\\x$ {{7*7}} 模型 نموذج"
SMALL = "model=llama3_8b gpus=8 tp=2 cp=1 gbs=16"
TINY = "model=llama_tiny gpu=cpu gpus=1"
# Of each chart that is shown: labels that overlap, leave the chart, or are too small to read.
BAD_LABELS = """() => [...document.querySelectorAll("svg")].flatMap((svg) => {
  const frame = svg.getBoundingClientRect(), scale = frame.width / svg.viewBox.baseVal.width;
  const labels = frame.width ? [...svg.querySelectorAll("text")] : [];
  const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 3;
  return labels.filter((label) => {
    const box = label.getBoundingClientRect();
    return parseFloat(getComputedStyle(label).fontSize) * scale < 9.3
      || box.left < frame.left - 1 || box.right > frame.right + 1 || box.top < frame.top - 2
      || labels.some((other) => other !== label && meet(box, other.getBoundingClientRect()));
  }).map((label) => label.textContent);
})"""

ROWS_OF_TILES = """() =>
  new Set([...document.querySelectorAll(".headlines div")].map((x) => x.offsetTop)).size"""


@pytest.fixture(scope="module")
def browser():
    if not picture.CHROMIUM:
        pytest.skip("there is no chromium on PATH")
    with picture.chromium() as running:
        yield running


@pytest.fixture
def opened(browser):
    """Open a page, and check that it logs nothing, fetches nothing, and fits three widths."""

    @contextlib.contextmanager
    def open_page(folder, html=None):
        file = Path(folder, REPORT_NAME).resolve()
        if html:
            file.write_text(html, encoding="utf-8")
        page, requests, complaints = browser.new_page(offline=True), [], []
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(complaint))
        page.goto(file.as_uri())
        for width in (375, 800, 1400):
            page.set_viewport_size({"width": width, "height": 900})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(BAD_LABELS) == []
            assert width == 375 or page.evaluate(ROWS_OF_TILES) <= 1
        yield page
        assert (requests, complaints) == ([file.as_uri()], [])
        assert page.locator("script").count() == 1 and not page.locator("img, a").count()
        ids = page.evaluate("[...document.querySelectorAll('[id]')].map((x) => x.id)")
        assert len(ids) == len(set(ids)) and file.stat().st_size < 400_000
        page.close()

    return open_page


def column(page, title, table=0):
    rows = page.locator("table").nth(table)
    place = [text.strip() for text in rows.locator("th").all_text_contents()].index(title)
    return rows.locator(f"td:nth-child({place + 1})").all_text_contents()


def numbers(texts):
    sizes = {"k": "e3", "M": "e6", "B": "e9", ",": ""}
    return [float(text.translate(str.maketrans(sizes))) for text in texts]


def candidate(preset, gpus, layout, **changes):
    recipe = modify_cfg(recipe_for(preset, gpus, **changes), **layout)
    return candidate_of(recipe, shipped_calibration())


def tuning_of(results, metric):
    recipe = candidate("llama2_7b", 8, {"tp": 2}).recipe
    tried = [Tried(Option(f"layout{n}", recipe), x, 2.0 + n, 40.0) for n, x in enumerate(results)]
    return Tuning(tried, metric, Path("history.csv"), None, [], lambda _: None)


def test_a_plans_page_agrees_with_its_json_and_sorts(configure, opened):
    plan = configure(f"{SMALL} top=12 price=2 report=true out=job format=json").json["candidates"]
    with opened("job") as page:
        assert page.locator("figure").count() == 6
        assert column(page, "layout") == [x["name"] for x in plan]
        for title, key in {"step s": "step_seconds", "days": "days", "cost": "cost"}.items():
            assert numbers(column(page, title)) == pytest.approx([x[key] for x in plan], rel=0.006)
        tips = page.locator("svg title").all_text_contents()
        for rank, x in enumerate(plan, start=1):
            assert any(tip.startswith(f"#{rank} {x['name']}: ") for tip in tips)
        assert "job/launch.sh" in page.locator("code").all_text_contents()
        low, high = re.search(r"days \((\S+) to (\S+)\)$", page.text_content("h1")).groups()
        days_a_second = plan[0]["days"] / plan[0]["step_seconds"]
        days_range = [seconds * days_a_second for seconds in plan[0]["step_seconds_range"]]
        assert numbers([low, high]) == pytest.approx(days_range, rel=0.005)
        for title in ("days", "GPU-hours", "cost"):
            digits = [re.sub(r"\D", "", x).strip("0") for x in column(page, title, table=1)]
            assert max(map(len, digits)) <= 3

        by_rank = page.get_by_role("button", name="#").first
        by_rank.click()
        by_rank.click()
        assert numbers(column(page, "#")) == list(range(12, 0, -1))  # as text, 9 would be first
        for key in (*["Tab"] * 4, "Enter"):
            page.keyboard.press(key)
        memory = numbers(column(page, "memory GiB"))
        assert memory == sorted(memory) and len(set(memory)) > 1
        assert page.locator("[aria-sort=ascending]").all_text_contents() == ["memory GiB"]


def test_marks_lie_on_their_side_of_the_memory_limit(configure, opened):
    plan = configure(f"{SMALL} report=true out=job format=json").json
    with opened("job") as page:
        limit = page.locator("svg").first.locator("path[style*=dasharray]").bounding_box()
        marks = page.locator("svg").first.evaluate(
            """(svg) => [...svg.querySelectorAll("use title")].map((tip) => {
              const box = tip.parentNode.getBoundingClientRect();
              return [parseFloat(tip.textContent.split(", ")[1]), (box.left + box.right) / 2];
            })"""
        )
        limit_gib, line = plan["cluster"]["memory_gib"], limit["x"] + limit["width"] / 2
        sides = {(gib > limit_gib, x > line) for gib, x in marks if abs(gib - limit_gib) > 1}
        assert sides == {(True, True), (False, False)}


def test_the_scatter_has_layouts_near_the_winner_that_the_sample_misses(configure, monkeypatch):
    monkeypatch.setattr(explaining, "MOST_COUNTED", 50)  # as sparse as for a large expert model
    line = "model=llama3_8b gpus=16 top=1 report=true out=job format=json"
    (best,) = configure(line).json["candidates"]
    html = Path("job", REPORT_NAME).read_text(encoding="utf-8")
    marks = [float(x) / best["step_seconds"] for x in re.findall(r": ([\d.]+) s, \S+ GiB<", html)]
    assert sum(x <= 1.15 for x in marks) >= 10 and max(marks) <= 1.51


@pytest.mark.parametrize(
    ("job", "said"),
    [
        ("model=gpt3 size=175 gpus=1024 tp=4 pp=32 vpp=3", "of the 32 stages are drawn"),
        ("model=mixtral_8x7b gpus=64 tp=1 ep=8 cp=1 pp=4", "expert traffic"),
        ("model=nemotron3_nano gpus=64 tp=1 cp=1 ep=4 pp=2 mbs=1", "23 x Mamba-2"),
        ("model=t5 size=3 gpus=16", "There is no pipeline"),
        ("model=llama3_8b gpus=8 engine=deepspeed", "times are extrapolated"),
        (TINY, "rough guesses"),
        (
            f"{SMALL} pp=4 vpp=1 mbs=1 zero=1 recompute=none sequence_parallel=true loss=plain "
            "offload=none activation_offload=none",
            "The one legal",
        ),
    ],
)
def test_every_kind_of_job_has_a_legible_page(configure, opened, job, said):
    assert configure(f"{job} report=true out=job").code == 0
    with opened("job") as page:
        assert page.locator("svg:visible").count() == 6
        assert said in page.text_content("main")


def test_a_plans_names_and_paths_stay_text(configure, opened):
    folder = "<b>a &amp; 'b"
    name = json.dumps(HOSTILE.replace("\\", ""), ensure_ascii=False)
    done = configure(
        f"{SMALL} pp=2 report=true", f"model.name={name}", f"gpu.name={name}", f"out={folder}"
    )
    assert done.code == 0, done.err
    with opened(folder) as page:
        assert page.title().count(json.loads(name)) == 2
        assert page.text_content("h1") == page.title()
        assert any(json.loads(name) in x for x in page.locator("svg title").all_text_contents())
        assert "<b>a &amp; " in page.locator("code").first.text_content()


def test_the_policy_stops_a_script_that_is_not_ours(browser):
    html = sweep_page([({}, ConfiguratorError("no"))], "configure -m")
    page = browser.new_page(offline=True)
    page.set_content(html.replace("<main>", "<main><script>window.ran = true</script>"))
    assert page.locator("th button").count() and not page.evaluate("window.ran")
    page.close()


def test_counts_without_a_plan_are_named_and_sort_last(configure, opened):
    line = "model=llama3_70b tp=8 cp=1 gpus=[8,64,1024] gpu=[h100,a100-80gb] price=2"
    rows = configure(f"{line} report=true out=job format=json").json["scaling"]
    with opened("job") as page:
        assert page.locator("svg").count() == 4
        planned = [row["cost"] for row in rows if row["cost"]]
        assert len(planned) == 4 and column(page, "layout").count("no plan") == 2
        assert all(row["problem"] in page.inner_text("main") for row in rows if row["problem"])
        for descending in (False, True):
            page.get_by_role("button", name="cost").click()
            *costs, empty, last = column(page, "cost")
            assert numbers(costs) == pytest.approx(sorted(planned, reverse=descending), rel=0.005)
            assert empty == last == ""


def test_a_late_cluster_is_no_bargain_and_a_budget_shows_sizes(configure, opened):
    late = "model=llama3_8b tp=2 pp=1 cp=1 gpus=[8,512] tokens=100B days=5 price=2"
    rows = configure(f"{late} report=true out=late format=json").json["scaling"]
    assert rows[0]["status"] == "late" and rows[0]["cost"] < rows[1]["cost"]
    with opened("late") as page:
        assert "512 x h100 cost the least of those in time" in page.text_content("main")
    assert configure("model=gpt3 gpus=[8,16] days=10 report=true out=sized").code == 0
    with opened("sized") as page:
        largest = column(page, "parameters")[-1]
        assert page.text_content("h2") == f"16 x h100 train {largest} parameters in time"


def test_a_sweeps_page_has_every_job_and_sorts_values_by_size(configure, opened):
    assert configure(f"-m {TINY} tokens=2T,300B report=true out=job").code == 0
    with opened("job") as page:
        assert "Job #2 finishes first" in page.locator("h2").all_text_contents()
        assert all(Path("job", name).is_dir() for name in column(page, "folder"))
        page.get_by_role("button", name="tokens=").click()
        assert column(page, "tokens=") == ["300B", "2T"]


def test_swept_values_and_errors_stay_text(opened, tmp_path):
    plan = Plan((candidate("llama2_7b", 8, {"tp": 2}),), considered=1)
    written = WrittenPlan(plan, tmp_path, ["recipe.yaml"], support_of(plan.best.recipe), None, None)
    values = ["<b>$\\x$</b> 模型", HOSTILE * 9, "W" * 200, "a\0\x1b\udc80\u202e\nb"]
    jobs = [*(({"k": x}, written) for x in values), ({"k": ""}, ConfiguratorError(HOSTILE))]
    with opened(tmp_path, sweep_page(jobs, HOSTILE)) as page:
        assert f"#1 k={values[0]}" in page.locator("svg text").all_text_contents()
        assert column(page, "k=") == [*values[:3], "a\\x00\\x1b\\udc80\\u202e\nb", ""]
        assert column(page, "layout")[-1] == "no plan"
        assert page.locator("code").all_text_contents() == [HOSTILE, HOSTILE]


def test_a_tuning_run_has_its_page(configure, opened):
    Path("job.sh").write_text(
        '[ "$1" = 1 ] && { echo "ValueError: <b>no</b>"; exit 3; }\n'
        'for _ in 1 2 3 4; do echo "step_seconds=$1"; done\n'
    )
    line = f"tune {TINY} gbs=4 recompute=none zero=0 steps=4 report=true out=job format=json"
    trials = configure(line, "command=sh job.sh {mbs}").json["trials"]
    measured = sorted(x["value"] for x in trials if x["status"] == OK)
    with opened("job") as page:
        assert numbers(column(page, "step s")) == measured
        assert page.locator("svg").count() == 2
        assert "ValueError: <b>no</b>" in page.locator("code").first.text_content()
        assert "sh job.sh 2" in page.locator("code").all_text_contents()


def test_tuning_by_a_metric_keeps_failures_apart_and_text_as_text(opened, tmp_path):
    results = [Result(OK, -5.0), Result(CRASH, detail=f"{HOSTILE}\n  last"), Result(OK, 7e6, 3.0)]
    tuning = tuning_of([*results, Result(NO_LOG)], Metric("$\\x$ <b>速度", maximize=True))
    with opened(tmp_path, tuning_page(tuning, f"Next: {HOSTILE}")) as page:
        assert column(page, "layout") == ["layout2", "layout0"]
        assert column(page, "prediction off by") == ["+33%", ""]
        assert "Trial 3 of 3 was the best" in page.locator("h2").all_text_contents()
        assert tuning.metric.name in page.locator("svg text").all_text_contents()
        assert page.locator("code").all_text_contents()[:2] == [results[1].detail, HOSTILE]
    with opened(tmp_path, tuning_page(tuning_of(results[1:2], Metric()), None)) as page:
        assert "no trial succeeded" in page.title() and not page.locator("svg, table").count()


def test_the_same_request_gives_the_same_bytes_whatever_the_users_settings(configure, tmp_path):
    line = f"{SMALL} pp=2 report=true"
    assert configure(line).code == 0
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "matplotlibrc").write_text("text.usetex: True\nlines.linewidth: 9\n")
    command = [sys.executable, "-m", "configurator", *line.split()]
    env = os.environ | {"PYTHONHASHSEED": "7", "SOURCE_DATE_EPOCH": "1"}
    done = subprocess.run(command, cwd=elsewhere, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    first, second = (file.read_bytes() for file in tmp_path.rglob(REPORT_NAME))
    assert first == second and b"http" not in first.replace(b"http-equiv", b"")


def test_a_missing_extra_is_named(monkeypatch):
    require_plotting()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ConfiguratorError, match=r'matplotlib cannot .* pip install "\.\[report\]"'):
        require_plotting()


@settings(max_examples=60)
@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 3), st.randoms(use_true_random=False))
def test_the_schedule_agrees_with_the_cost_models_simulation(pp, vpp, groups, random):
    chunks = [[random.randint(1, 4) for _ in range(vpp if pp > 1 else 1)] for _ in range(pp)]
    microbatches = groups * pp if vpp > 1 else random.randint(1, 9)
    stages = simulate([[Seconds(x / 3, 2 * x / 3) for x in row] for row in chunks], microbatches)
    assert stages[0][-1].end == pytest.approx(simulated_layer_times(chunks, microbatches))
    for passes in stages:
        assert len({x.task for x in passes}) == 2 * microbatches * len(chunks[0])
        assert all(a.end <= b.start for a, b in itertools.pairwise(passes))


@pytest.mark.parametrize(
    ("preset", "layout"),
    [
        ("llama3_8b", {"tp": 2, "pp": 4}),
        ("llama2_7b", {"tp": 2, "pp": 4, "vpp": 2, "recompute": "full"}),
        ("t5_3b", {"tp": 8}),
    ],
)
def test_the_simulated_step_takes_as_long_as_the_predicted(preset, layout):
    best = candidate(preset, 8, {**layout, "mbs": 1}, gbs=16)
    left_out = sum(best._estimate.seconds[x] for x in ("pp", "dp", "optimizer", "stragglers"))
    simulated = simulate(chunk_seconds(best), 16)[0][-1].end
    assert simulated == pytest.approx(best.step_seconds - left_out, rel=0.04)


@pytest.mark.parametrize(("pp", "vpp", "drawn"), [(128, 1, True), (32, 8, True), (128, 4, False)])
def test_a_huge_pipeline_is_cut_down_and_says_so(pp, vpp, drawn):
    layout = {"pp": pp, "vpp": vpp, "mbs": 1}
    chart = schedule_chart(candidate("llama2_7b", pp, layout, model={"layers": 512}, gbs=65_536))
    assert bool(chart.svg) == drawn and len(chart.svg + chart.wide_svg) < 280_000
    assert (f"of the {pp} stages are drawn" if drawn else "too many to draw") in chart.caption


def test_the_readmes_picture_is_small_and_can_be_made_again(browser, tmp_path):
    report = tmp_path / REPORT_NAME
    report.write_text(tuning_page(tuning_of([Result(OK, 1.0, 1.0)], Metric()), None), "utf-8")
    picture.save_top(browser, report, tmp_path / "top.png")
    for file in (tmp_path / "top.png", picture.PICTURE):
        assert 10_000 < file.stat().st_size < 150_000
