"""The page of `python -m memory report --html`, in a real browser."""

import contextlib
import itertools
import os
import pickle
import sys

import numpy as np
import pytest
from browser import NoBrowserError, browser, console_errors, open_page, wait_until_drawn
from helpers import MiB, eventually
from journals import ALLOC, BACKWARD, CALL, CAUSE, FREE, REFUSAL, SEGMENT_MAP, Journal, user
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.support.select import Select

from memory.cli import main
from memory.report.page import document

SECOND = 10**9
NAMES = ("</script>", "<img src=x onerror=f()>", "<a href=x>a</a>", "<b>b</b>", "$x$", "%{x}")
MARKUP = " ".join((*NAMES, "$data", "<!--<script>", "&amp;"))


@pytest.fixture(scope="module")
def driver():
    with contextlib.ExitStack() as stack:
        try:
            yield stack.enter_context(browser())
        except NoBrowserError as error:
            (pytest.fail if os.environ.get("TEST_NEEDS_PROGRAMS") else pytest.skip)(str(error))


@pytest.fixture
def write(tmp_path):
    def write(trace, name="trace", ended=True):
        path, output = tmp_path / name, tmp_path / "page.html"
        if isinstance(trace, Journal):
            trace.save(path, ended)
        else:
            path.write_bytes(pickle.dumps(trace))
        assert main(["report", str(path), "--html", str(output)]) == 0
        return output

    return write


@pytest.fixture
def show(driver, write):
    def show(trace, **options):
        open_page(driver, write(trace, **options))
        return Reader(driver)

    yield show
    assert not console_errors(driver)


class Reader:
    """Uses the page with the mouse. Times are in seconds, and sizes in MiB."""

    def __init__(self, driver):
        self.driver = driver

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        found = self.driver.find_elements("css selector", selector)
        return [" ".join(each.text.split()) for each in found]

    def text(self, selector):
        return " ".join(self.texts(selector))

    def press(self, selector):
        self.find(selector).click()
        wait_until_drawn(self.driver)

    def group_by(self, grouping):
        self.press(f"#groupings [value={grouping}]")

    def choose(self, view):
        Select(self.find("#view")).select_by_visible_text(view)
        wait_until_drawn(self.driver)

    def plotted(self, chart, what):
        return self.driver.execute_script(f"return document.getElementById('{chart}').{what}")

    def times(self, chart="chart"):
        return [each / 1e6 for each in self.plotted(chart, "layout.xaxis.range")]

    def heights(self, chart="chart"):
        """For each band's upper edge, and then for each line, the heights that are drawn."""
        return [[y / MiB for y in ys] for ys in self.plotted(chart, "data.map((each) => each.y)")]

    def mouse_to(self, time, size, chart="chart"):
        box = self.plotted(chart, "querySelector('.nsewdrag').getBoundingClientRect()")
        (first, last), top = self.times(chart), self.plotted(chart, "layout.yaxis.range[1]")
        actions = ActionBuilder(self.driver, duration=30)
        actions.pointer_action.move_to_location(
            round(box["left"] + box["width"] * (time - first) / (last - first)),
            round(box["bottom"] - box["height"] * size * MiB / top),
        )
        actions.perform()

    def click(self, time, size):
        self.mouse_to(time, size)
        ActionChains(self.driver).click().perform()
        wait_until_drawn(self.driver)

    def drag(self, first, last, chart="chart"):
        self.mouse_to(first, 1, chart)
        ActionChains(self.driver).click_and_hold().perform()
        self.mouse_to(last, 1, chart)
        ActionChains(self.driver).release().perform()
        wait_until_drawn(self.driver)


def training(version=1):
    """Step n takes the seconds from n to n + 1, and keeps 2 MiB. The peak is in the last."""
    journal = Journal(tick=1000, version=version)
    trainer, worker = journal.process("trainer"), journal.process("worker")
    trainer.event(SEGMENT_MAP, 1 << 40, 256 * MiB)
    trainer.label(trainer.alloc(40 * MiB, user(1), tags=("model",)), "parameters", "encoder")
    trainer.mapped(4096, 16 * MiB, "embedding")
    worker.alloc(3 * MiB, user(2), place="shared")
    for step in range(10):
        journal.time = step * SECOND + SECOND // 10
        stack = ("/app/model.py", 7, "forward"), CALL, CALL, CALL, user(3)
        hidden = [trainer.alloc(size * MiB, *stack, module="encoder") for size in (10, 50)]
        journal.time = step * SECOND + SECOND // 2
        trainer.alloc(2 * MiB, user(4))
        trainer.free(*hidden)
        gradient = trainer.label(trainer.alloc(20 * MiB, BACKWARD, user(5)), "gradients")
        journal.time = (step + 1) * SECOND
        trainer.free(gradient)
        trainer.step()
        own = {"resident": (300 + step) * MiB, "allocated": 50 * MiB}
        trainer.job((351 + step) * MiB, 400 * MiB, (trainer, own), (worker, {"resident": 70 * MiB}))
    return journal


def churn(process, count, stacks, seed=0):
    """Blocks of up to 1 MiB in rounds of 50, from this many lines."""
    random = np.random.default_rng(seed)
    ids = np.array([process.stack(user(1000 + line)) for line in range(stacks)])
    shape = count // 50, 1, 50
    addresses = np.broadcast_to(np.arange(1, 51) << 24, shape)
    columns = addresses, random.integers(1, MiB, shape), random.choice(ids, shape)
    actions = np.tile(np.repeat([ALLOC, FREE], 50), count // 50)
    process.events(actions, *(np.repeat(column, 2, axis=1).ravel() for column in columns))


def test_the_first_screen_says_how_the_run_ended_and_what_piles_up(show):
    reader = show(training(), ended=False)
    ended, peak, growth = reader.texts(".finding")
    assert "Cut short after 10.00 s" in ended
    assert "360.00 MiB, 90% of its limit" in ended
    assert "Peak on cpu 120.00 MiB" in peak
    assert "+2.00 MiB per step /app/train.py:4 in main" in growth
    assert reader.texts("#chart .annotation") == ["cut short", "peak 120.00 MiB"]
    assert reader.text("#groupings [aria-pressed=true]") == "role"
    assert reader.text("#moment") == "At the peak, 9.50 s, after 9 steps"
    assert "Peak: 120.00 MiB" in reader.text("#report")
    assert "70.00 MiB 0 B 0 B 0 B 0 B 0 B worker (pid 101)" in reader.texts("#overview tr")

    reader.press(".finding.warning")
    assert reader.text("#blocks h3") == "/app/train.py:4 in main: 20.00 MiB"


@pytest.mark.parametrize("status", [0, 1])
def test_a_refusal_shows_its_cause_and_whether_it_ended_the_run(show, status):
    journal = training(version=2)
    trainer, worker = journal.processes
    worker.alloc(900 * MiB, user(2), place="shared")
    trainer.event(REFUSAL, 0, 900 * MiB, trainer.stack(user(6), user(7)))
    trainer.event(CAUSE, 400 * MiB, 2)
    trainer.note("ending", lines=[], status=status)
    reader = show(journal)
    first = reader.texts(".finding")[0]
    assert first.startswith("Ended out of memory 900.00 MiB" if status else "Ended normally")
    assert reader.text("#view :checked") == "cpu in trainer (pid 100)"
    assert reader.texts("#chart .annotation") == ["refused 900.00 MiB", "peak 120.00 MiB"]
    assert len(reader.texts(".finding.alarm")) == len(reader.texts(".refusal")) == status
    reader.click(3.3, 80)
    assert not reader.texts(".refusal")
    for show_refusal in (lambda: reader.click(9.99, 80), lambda: reader.press("button.finding")):
        reader.click(3.3, 80)
        show_refusal()
        assert ("ended the run" if status else "the program went on") in reader.text(".refusal h3")
        assert "Cause: the job's limit, 400.00 MiB." in reader.text(".refusal")
        assert reader.texts(".refusal li") == [f"/app/train.py:{n} in main" for n in (6, 7)]


def test_a_killed_worker_is_marked_and_a_fork_counts_only_its_own(show):
    journal = Journal(version=2)
    parent, worker = journal.process(), journal.process("worker")
    parent.alloc(64 * MiB)
    inherits = {"allocated": 84 * MiB, "inherited": 64 * MiB}
    journal.sample(90 * MiB, (parent, {"allocated": 64 * MiB}), (worker, inherits))
    parent.note("death", pid=101, signal=9, time=journal.time)
    reader = show(journal)
    assert "worker (pid 101) was ended by SIGKILL" in reader.text(".finding.alarm")
    assert reader.texts("#job-chart .annotation") == ["SIGKILL: pid 101"]
    assert max(reader.heights("job-chart")[-1]) == 84


def test_each_grouping_divides_the_same_bytes(show):
    reader = show(training())
    mapped = "mapped parameters 16.00 MiB"
    expected = {
        "module": {mapped, "encoder 100.00 MiB", "(no module) 20.00 MiB"},
        "tag": {mapped, "model 40.00 MiB", "(no tag) 80.00 MiB"},
        "line": {
            mapped,
            "/app/train.py:1 in main 40.00 MiB",
            "/app/train.py:4 in main 20.00 MiB",
            "/app/train.py:5 in main 0 B",
            "/app/model.py:7 in forward 60.00 MiB",
        },
    }
    for grouping, bands in expected.items():
        reader.group_by(grouping)
        assert set(reader.texts("#legend button")) == bands
        *_, top, reserved = reader.heights()
        assert (max(top), max(reserved)) == (136, 256)
        assert reader.text("#legend .total") == "Total 136.00 MiB"
    totals = [row for row in reader.texts("#report tr") if row.endswith("Total")]
    assert [row.split()[0] for row in totals[:4]] == ["136.00"] * 4
    reader.group_by("role")
    assert {mapped, "parameters 40.00 MiB"} < set(reader.texts("#legend button"))
    reader.press("#legend button")
    assert reader.texts("#blocks .row") == ["embedding 16.00 MiB"]


def test_a_call_that_holds_most_is_split_by_its_librarys_lines(show):
    journal = Journal(tick=SECOND // 10, version=2)
    process, file = journal.process(), "/env/site-packages/trainer/loop.py"
    process.alloc(5 * MiB, (file, 1, "load"), user(1))
    process.alloc(30 * MiB, (file, 2, "build"), user(2))
    for _ in range(10):
        process.alloc(3 * MiB, (file, 3, "log"), user(2))
        process.step()
    reader = show(journal)
    reader.group_by("line")
    assert set(reader.texts("#legend button")) == {
        "/app/train.py:1 in main 5.00 MiB",
        "/app/train.py:2 in main, through trainer/loop.py:2 in build 30.00 MiB",
        "/app/train.py:2 in main, through trainer/loop.py:3 in log 30.00 MiB",
    }


def test_a_role_keeps_its_colour_whatever_other_roles_there_are(show):
    def colour(*roles):
        journal = Journal()
        process = journal.process()
        for role in roles:
            process.label(process.alloc(MiB), role)
        reader = show(journal)
        reader.group_by("role")
        return reader.plotted("chart", f"data[{len(roles) - 1}].fillcolor")

    assert colour("gradients") == colour("parameters", "gradients") != colour("parameters")


def test_a_click_lists_the_bands_blocks_at_that_moment(show):
    reader = show(training())
    reader.group_by("line")
    reader.click(3.3, 80)
    assert reader.text("#blocks h3") == "/app/model.py:7 in forward: 60.00 MiB"
    assert reader.texts(".block-list li") == [
        "50.00 MiB from 3.10 s to 3.50 s",
        "10.00 MiB from 3.10 s to 3.50 s",
    ]
    assert reader.texts(".stack .user") == ["/app/model.py:7 in forward", "/app/train.py:3 in main"]
    assert reader.text(".stack > .library") == (
        "torch/nn/modules/module.py:1750 in _call_impl 2 more library frames"
    )
    assert not reader.texts(".partial")

    reader.click(3.8, 60)
    assert reader.text("#blocks h3") == "/app/train.py:5 in main: 20.00 MiB"
    reader.click(6.8, 20)
    assert reader.texts(".block-list li") == ["40.00 MiB from 0.00 s, never freed"]


def test_the_charts_zoom_together(show):
    reader = show(training())
    whole, moment = reader.times(), reader.text("#moment")
    for chart, wanted in (("chart", [2, 6]), ("job-chart", [3, 4])):
        reader.drag(*wanted, chart)
        assert reader.times() == reader.times("job-chart") == pytest.approx(wanted, abs=0.03)
    assert max(reader.heights()[-2]) == 40 + 60 + 4 * 2 + 16
    assert reader.text("#moment").startswith("At 3.50")
    reader.press("#reset")
    assert (reader.times(), reader.text("#moment")) == (whole, moment)

    reader.drag(2, 6)
    ActionChains(reader.driver).move_by_offset(-50, -50).perform()

    def is_reset_by_a_double_click():  # on a busy machine the clicks may come too far apart
        ActionChains(reader.driver).pause(0.4).double_click().perform()
        wait_until_drawn(reader.driver)
        return reader.times() == whole

    assert any(is_reset_by_a_double_click() for _ in range(10))


def test_a_zoom_marks_the_steps_and_stays_within_the_run(show):
    reader = show(training())
    whole = reader.times()
    reader.drag(1.5, -0.5)
    assert reader.times() == pytest.approx([whole[0], 1.5], abs=0.03)
    assert reader.texts("#chart .annotation") == ["step 1"]


def test_the_keyboard_alone_zooms_and_moves(show):
    reader = show(training())
    whole, peak = reader.times(), reader.text("#moment")

    def press(*keys):
        reader.find("#chart").send_keys(*keys)
        wait_until_drawn(reader.driver)
        return reader.times(), reader.text("#moment")

    assert press(Keys.LEFT)[1] != peak
    (first, last), _ = press("+")
    assert last - first == pytest.approx((whole[1] - whole[0]) / 2)
    assert press(Keys.SHIFT, Keys.LEFT)[0][0] < first
    assert press("0") == (whole, peak)


def test_a_phone_in_the_dark_can_read_and_tap(show, driver):
    size = {"height": 800, "deviceScaleFactor": 1, "mobile": False}
    dark = [{"name": "prefers-color-scheme", "value": "dark"}]
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size | {"width": 390})
    driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": dark})
    try:
        reader = show(training())
        assert driver.execute_script("return document.documentElement.scrollWidth") == 390
        cells = driver.find_elements("css selector", "#overview td:last-child")
        assert min(cell.size["width"] for cell in cells) > 150
        assert (
            reader.find("body").value_of_css_property("background-color") == "rgba(18, 22, 29, 1)"
        )
        reader.find("#chart").location_once_scrolled_into_view  # noqa: B018
        box = reader.plotted("chart", "querySelector('.nsewdrag').getBoundingClientRect()")
        point = {"x": box["left"] + 0.33 * box["width"], "y": box["bottom"] - 5}
        for kind, points in (("touchStart", [point]), ("touchEnd", [])):
            driver.execute_cdp_cmd(
                "Input.dispatchTouchEvent", {"type": kind, "touchPoints": points}
            )
        assert eventually(lambda: reader.text("#moment").startswith("At 3.1"))
    finally:
        driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size | {"width": 1280})
        driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": []})


def test_every_tag_can_be_found_and_a_long_path_shows_its_end(show):
    journal = Journal()
    process = journal.process()
    for number in range(25):
        process.alloc(
            (number + 1) * MiB, (f"/{'long/' * 30}a.py", number + 1, "f"), tags=(f"t{number}",)
        )
    reader = show(journal)
    reader.group_by("tag")
    reader.press("#legend button")
    names = {row.split()[0] for row in reader.texts("#legend button, #blocks .row")}
    assert names >= {f"t{number}" for number in range(25)}
    reader.group_by("line")
    frame, text = (
        reader.find(f"#legend button:nth-of-type(2) {each}").rect for each in (".name", "bdi")
    )
    assert text["x"] < frame["x"] - 100
    assert text["x"] + text["width"] == pytest.approx(frame["x"] + frame["width"], abs=2)


def test_the_jobs_chart_has_each_process_and_the_limit(show):
    reader = show(training())
    names = ["trainer (pid 100)", "worker (pid 101)", "limit", "used", "allocated"]
    assert reader.texts("#job-legend li") == names
    assert [max(each) for each in reader.heights("job-chart")] == [309, 379, 400, 360, 50]
    reader.mouse_to(4.5, 340, "job-chart")
    assert reader.text("#tooltip .pointed") == "worker (pid 101) 70.00 MiB"
    assert "used 354.00 MiB" in reader.texts("#tooltip .row")


def test_another_process_can_be_chosen_and_still_points_to_the_growth(show):
    reader = show(training())
    reader.choose("shared in worker (pid 101)")
    assert reader.texts("#legend button") == ["/app/train.py:2 in main 3.00 MiB"]
    assert "Peak: 3.00 MiB" in reader.text("#report")
    assert "Growth on cpu in trainer (pid 100)" in reader.text(".finding.warning")
    reader.press(".finding.warning")
    assert reader.text("#view :checked") == "cpu in trainer (pid 100)"


def test_many_workers_are_folded(show, monkeypatch):
    monkeypatch.setattr(document, "MOST_VIEWS", 5)
    journal = Journal()
    parent = journal.process("parent")
    parent.alloc(500 * MiB)
    for number in range(40):
        worker = journal.process("worker")
        worker.alloc((number + 1) * MiB)
        parent.job(0, None, (parent, {"resident": 600 * MiB}), (worker, {"resident": 50 * MiB}))
    reader = show(journal)
    names = ["parent (pid 100)", "40 other processes", "used", "allocated"]
    assert reader.texts("#job-legend li") == names
    assert max(reader.heights("job-chart")[1]) == 650
    assert reader.texts("#view option")[1:] == [f"cpu in worker (pid {140 - n})" for n in range(4)]
    assert "36 smaller places" in reader.text("#message")


def test_thinning_keeps_every_spike_and_zooming_shows_more(show, monkeypatch):
    monkeypatch.setattr(document, "MOST_DATA_BYTES", 400_000)
    journal = Journal(tick=20_000)
    process = journal.process()
    for spike in (100, 200, 150):
        churn(process, 100_000, stacks=20, seed=spike)
        process.free(process.alloc(spike * MiB, user(1)))
    reader = show(journal)
    assert {100, 150, 200} < set(reader.heights()[-2])
    assert reader.texts(".block-list .size") == ["200.00 MiB"]

    def points(first, last):
        return sum(first < x / 1e6 < last for x in reader.plotted("chart", "data[0].x"))

    before = points(1, 2)
    reader.drag(1, 2)
    assert points(1, 2) > 4 * before
    reader.click(1.5, 0.2)
    reader.press("#legend button")
    assert reader.text("#blocks h3").startswith("(13 more)")


def test_blocks_without_room_are_folded_by_origin_or_said_to_be_missing(show, monkeypatch):
    monkeypatch.setattr(document, "MOST_DATA_BYTES", 30_000)
    journal = Journal()
    process = journal.process()
    for _ in range(3000):
        process.alloc(4096, user(1), tags=("one line",))
    for line in range(2000):
        process.alloc(1024, user(100 + line), tags=("many lines",))
    reader = show(journal)
    assert reader.text("#blocks h3") == "one line: 11.72 MiB"
    assert "3,000 blocks" in reader.text(".origin > summary")
    assert not reader.texts(".partial")
    reader.click(4.9, 12.5)
    assert reader.text("#blocks h3").startswith("many lines")
    assert reader.text(".partial").startswith("This list is partial")


def test_folded_blocks_add_up_to_their_band_as_they_come_and_go(show, monkeypatch):
    monkeypatch.setattr(document, "MOST_DATA_BYTES", 100_000)
    journal = Journal(tick=500_000)
    churn(journal.process(), 10_000, stacks=1)
    reader = show(journal)
    reader.drag(4, 4.5)
    sizes = set()
    for time in (4.11, 4.22, 4.33):
        reader.click(time, 0.5)
        sizes.add(size := reader.text(".origin > summary .size"))
        assert reader.text("#blocks h3") == f"/app/train.py:1000 in main: {size}"
        assert reader.texts(".block-list li")[-1].endswith("blocks")
    assert len(sizes) == 3


def test_names_stay_text(show):
    journal = Journal()
    process = journal.process(MARKUP)
    process.mapped(4096, MiB, MARKUP)
    frame = f"{MARKUP}.py", 1, MARKUP
    for _ in range(10):
        process.alloc(MiB, frame, module=MARKUP, tags=(MARKUP,))
        process.alloc(1, place=MARKUP)
        process.step()
        process.job(MiB, None, (process, {"resident": 20 * MiB}))
    process.event(REFUSAL, 0, MiB, process.stack(frame))
    title = MARKUP.replace("/", "")
    reader = show(journal, name=title)

    def check(*selectors):
        for selector in selectors:
            assert MARKUP in reader.text(selector), selector
        assert len(reader.texts("script")) == 3
        assert not reader.texts("img, a, b, tspan, .MathJax")

    assert reader.driver.title == reader.text("h1") == f"Memory report: {title}"
    check(".finding.alarm", ".finding.warning", "#view", "#job-legend", "#report", "#overview")
    reader.mouse_to(0.02, 10, "job-chart")
    check("#tooltip")
    for grouping in ("line", "tag", "module"):
        reader.group_by(grouping)
        reader.click(0.025, 2)
        reader.mouse_to(0.027, 2)
        check("#tooltip", "#legend", "#blocks h3", ".origin > summary .note", ".stack")
    reader.press("#legend button")
    check("#blocks .row")


def test_the_page_may_load_and_run_nothing_else(show, tmp_path):
    (script := tmp_path / "other.js").write_text("document.title = 'ran'")
    reader = show(training())
    blocked = reader.driver.execute_async_script(
        """const [address, done] = arguments, blocked = [];
        addEventListener("securitypolicyviolation", (event) => {
          if (blocked.push(event.effectiveDirective) === 3) done(blocked);
        });
        document.body.append(Object.assign(document.createElement("script"), { src: address }));
        new Image().src = address;
        fetch(address).catch(() => {});""",
        script.as_uri(),
    )
    assert sorted(blocked) == ["connect-src", "img-src", "script-src-elem"]
    assert console_errors(reader.driver)


def test_a_snapshot_without_times_is_drawn_by_event(show):
    events = [
        {"action": action, "addr": address, "size": MiB}
        for action, address in itertools.product(("alloc", "free_completed"), (0, MiB))
    ]
    reader = show({"segments": [], "device_traces": [events]})
    assert reader.text("#moment") == "At the peak, event 2"
    assert reader.heights()[0][:5] == [0, 1, 2, 1, 0]
    assert not reader.find("#job").is_displayed()


def test_a_snapshot_without_events_shows_its_blocks(show):
    block = {"size": MiB, "state": "active_allocated"}
    reader = show({"segments": [{"address": 0, "total_size": MiB, "blocks": [block]}]})
    assert reader.texts(".block-list li") == ["1.00 MiB from before the recording, never freed"]
    assert set(reader.heights()[0]) == {1}


def test_traces_without_blocks_say_so(show):
    reader = show({"segments": []})
    assert reader.text("#message") == "The trace is empty."
    assert not reader.find("main").is_displayed()

    journal = Journal()
    process = journal.process()
    process.job(MiB, None, (process, {"resident": 2 * MiB}))
    reader = show(journal, ended=False)
    assert reader.text("#message") == "The trace has no blocks."
    assert max(reader.heights("job-chart")[0]) == 2


def test_the_page_stays_under_10_mb(write):
    journal = Journal(tick=1000)
    churn(journal.process(), 300_000, stacks=3000)
    for seed in range(30):
        churn(journal.process(), 10_000, stacks=100, seed=seed)
    text = write(journal).read_bytes()
    assert 7e6 < len(text) < 10e6
    assert b"<title>Memory report: " in text[:1024]


def test_a_missing_extra_is_named(monkeypatch, capsys, tmp_path):
    monkeypatch.setitem(sys.modules, "plotly", None)
    monkeypatch.setattr(document, "_fixed_parts", document._fixed_parts.__wrapped__)
    path = Journal().save(tmp_path / "trace")
    assert main(["report", str(path), "--html", str(tmp_path / "page.html")]) == 2
    assert "needs plotly; install it, or this project's extra 'report'" in capsys.readouterr().err
