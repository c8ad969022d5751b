"""The page in a real Chromium."""

import os
import shutil

import pytest
from written_runs import ESCAPES, ESCAPES_SPELLED, MARKUP, episode, step, updates, write_run

from sayso.report import write_report

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tab():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        # Chromium's sandbox refuses to run as root.
        browser = driver.chromium.launch(executable_path=chromium, chromium_sandbox=os.geteuid() != 0)
        yield browser.new_page(offline=True)
        browser.close()


@pytest.fixture
def show(tab, tmp_path):
    """Opens a report, which must neither complain nor ask for anything but itself."""
    problems, requests = [], []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda message: problems.append(message.text),
        "request": lambda request: requests.append(request.url),
    }
    address = (tmp_path / "page.html").as_uri()

    def open_report(*runs):
        write_report(runs, tmp_path / "page.html")
        tab.goto(address)
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_report
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert (problems, requests) == ([], [address])


def texts(page, selector):
    return page.eval_on_selector_all(selector, "nodes => nodes.map(node => node.textContent)")


def test_it_opens_on_the_last_episode_and_steps_through_it(show, tmp_path):
    rows = "########/##..or##/##kyLb##/########"
    walk = episode(
        step(snapshot=f"grid1 {rows} 1,1,1 .."),
        step(action="right", value=-0.125, reward=1.0, goal="rest", snapshot=f"grid1 {rows} 1,2,2 xe"),
    )
    failure = episode(step(probabilities=[], value=None), success=False, stop="time_limit", seed=5)
    page = show(write_run(tmp_path / "run", updates([0.0, 1.0]), [failure, walk]))
    assert page.is_visible("[data-metric=return] svg")
    assert texts(page, "#goal, #position, #prompt") == ["leave", "step 1 of 2", "Go: "]
    assert texts(page, ".candidate") == ["left25.0%", "right75.0%"]
    short, long = page.eval_on_selector_all(".candidate i", "bars => bars.map(bar => bar.offsetWidth)")
    assert long / short == pytest.approx(3, rel=0.02)
    assert texts(page, "#picture title") == ["red ball", "yellow key", "blue locked door", "agent"]
    assert page.get_attribute(".agent", "transform") == "translate(1.5 1.5) rotate(90)"

    page.keyboard.press("ArrowRight")
    assert texts(page, "#goal, .chosen, #value, #reward") == ["rest", "right75.0%", "−0.125", "1.000"]
    assert page.get_attribute(".agent", "transform") == "translate(1.5 2.5) rotate(180)"
    assert texts(page, "#picture p") == ["Carrying: grey box"]
    assert page.is_disabled("#forward")
    page.click("#back")
    assert texts(page, "#position") == ["step 1 of 2"]
    page.keyboard.press("p")
    page.wait_for_selector("#position:has-text('step 2 of 2')")
    assert texts(page, "#run-through") == ["Play"]

    page.keyboard.press("j")
    assert texts(page, "#about") == ["Episode 1 · update 1 · seed 5 · cut at the time limit"]
    assert texts(page, ".candidate, #value, #picture") == ["", "left", "right", "–"]
    page.select_option("#filter", "true")
    assert texts(page, "#list button") == ["✓121.000"]


def test_an_episode_without_a_defined_success_gets_no_verdict(show, tmp_path):
    page = show(write_run(tmp_path / "run", [], [episode(has_success=False, **{"return": 0.4})]))
    assert texts(page, "#list button, #verdict") == ["110.400", "return 0.400"]
    assert page.is_hidden("#filter")


def test_written_replies_and_a_history_that_grows(show, tmp_path):
    reply = {"candidates": None, "tokens": [7, 8], "logprobs": [0.0, -0.69315]}
    dialogue = episode(
        step(**reply, prompt="Q1 ", action="four", finished=True),
        step(**reply, prompt=" Q2 ", action="six", finished=False, continues=True, snapshot={"low": 5}),
        step(**reply, prompt="afresh", action="five", finished=True),
    )
    page = show(write_run(tmp_path / "empty"), write_run(tmp_path / "run", [], [dialogue], seed=1))
    page.click("#forward")
    assert texts(page, "#action pre, #prompt") == ["six", "Q1 four Q2 "]
    assert texts(page, "#picture, #decided") == ['{\n "low": 5\n}', "Reply, cut at its length limit"]
    assert page.get_attribute(".tokens span:last-child", "title") == "token 8: 50.0%"
    page.fill("#slider", "2")
    assert texts(page, "#prompt") == ["afresh"]
    page.select_option("#run", "empty")
    assert page.is_hidden("#viewer")
    assert texts(page, "#sampled")[0].startswith("No episode is logged")


def test_markup_and_escapes_stay_text(show, tmp_path):
    text, shown = MARKUP + ESCAPES, MARKUP + ESCAPES_SPELLED
    fields = dict.fromkeys(["observation", "prompt", "action", "snapshot"], text)
    steps = step(**fields, candidates=[text], probabilities=[1.0]), step(**fields, candidates=None)
    metrics = [{**line, MARKUP: line["update"]} for line in updates([0.0, 1.0])]
    odd = write_run(
        tmp_path / "<i>odd", metrics, [episode(*steps, goal=text)], prompt={"system": MARKUP + "\x1b"}
    )
    page = show(odd, write_run(tmp_path / "plain", prompt={"system": "plain"}))
    assert texts(page, "#goal, #picture, .chosen span:first-child, #observation, #prompt") == [shown] * 5
    page.keyboard.press("ArrowRight")
    assert texts(page, "#action") == [shown]
    assert texts(page, "#curves .key")[0] == rf"prompt.system={MARKUP}\x1b"
    assert texts(page, "figcaption") == ["return", MARKUP]
    assert texts(page, "#run option") == ["<i>odd", "plain"]
    assert (page.locator("img").count(), page.title()) == (0, "2 runs compared · sayso")

    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 380
