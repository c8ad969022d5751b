"""The episode viewer, in a real Chromium."""

import pytest
from playwright.sync_api import expect
from written_runs import ESCAPES, ESCAPES_SPELLED, MARKUP, episode, reply, step, texts, updates, write_run

pytestmark = pytest.mark.slow


def test_it_opens_on_the_last_episode_and_steps_through_it_to_the_final_state(show, tmp_path):
    rows = "########/##..or##/##kyLb##/########"
    walk = episode(
        step(snapshot=f"grid1 {rows} 1,1,1 .."),
        step(action="right", value=-0.125, reward=1.0, goal="rest", snapshot=f"grid1 {rows} 1,2,2 xe"),
        final_snapshot=f"grid1 {rows} 1,2,3 ..",
        final_observation="a wall",
    )
    failure = episode(step(probabilities=[], value=None), success=False, stop="time_limit", seed=5)
    page = show(write_run(tmp_path / "run", updates([0.0, 1.0]), [failure, walk]))
    assert texts(page, "#goal, #position, .prompt") == ["leave", "step 1 of 2", "Go: "]
    assert texts(page, ".candidate") == ["left25.0%", "right75.0%"]
    short, long = page.eval_on_selector_all(".candidate i", "bars => bars.map(bar => bar.offsetWidth)")
    assert long / short == pytest.approx(3, rel=0.02)
    assert texts(page, ".picture title") == ["red ball", "yellow key", "blue locked door", "agent"]
    assert page.get_attribute(".agent", "transform") == "translate(1.5 1.5) rotate(90)"

    page.click("#forward")
    assert texts(page, "#goal, .chosen, .numbers dd") == [
        "rest",
        "right75.0%",
        "−0.125",
        "1.000",
        "1.000",
        "",
    ]
    assert texts(page, ".picture p") == ["Carrying: grey box"]
    page.keyboard.press("ArrowRight")
    assert texts(page, "#position, .observation") == ["the end", "a wall"]
    assert page.get_attribute(".agent", "transform") == "translate(1.5 2.5) rotate(270)"
    assert page.is_disabled("#forward")
    page.keyboard.press("ArrowLeft")
    assert texts(page, "#position") == ["step 2 of 2"]
    page.keyboard.press("p")
    page.wait_for_selector("#position:has-text('the end')")
    assert texts(page, "#run-through") == ["Play"]

    page.keyboard.press("j")
    assert texts(page, "#about") == ["update 1 · seed 5 · cut at the time limit · link"]
    assert texts(page, ".candidate, .picture") == ["left", "right"]
    page.select_option("#filter", "successes")
    assert texts(page, "#list button > *") == ["✓ 1.000update 1 · 2 steps", "leave", "left, right"]


def test_the_arrow_keys_belong_to_the_page_until_the_viewer_has_the_focus(show, tmp_path):
    page = show(write_run(tmp_path / "run", [], [episode(step(), step(), seed=seed) for seed in range(3)]))
    page.evaluate("taken = []; addEventListener('keydown', (event) => taken.push(event.defaultPrevented))")
    for key in ("ArrowRight", "j", "ArrowDown"):
        page.keyboard.press(key)
    assert texts(page, "#about, #position") == ["update 1 · seed 2 · link", "step 1 of 2"]
    page.focus("#list [aria-current=true]")
    for key in ("ArrowDown", "ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    assert texts(page, "#about, #position") == ["update 1 · seed 0 · link", "step 2 of 2"]
    assert page.evaluate("taken") == [False] * 3 + [True] * 3


def test_an_episodes_link_survives_a_reload(show, tmp_path):
    played = [episode(step(), step(), seed=seed) for seed in range(3)]
    page = show(write_run(tmp_path / "a", [], played), write_run(tmp_path / "b & #c", [], played, seed=1))
    page.select_option("#run", "b & #c")
    page.click("#list button:nth-child(2)")
    page.click("#forward")
    page.reload()
    assert texts(page, "#run :checked, #about, #position") == [
        "b & #c",
        "update 1 · seed 1 · link",
        "step 2 of 2",
    ]
    assert page.get_attribute("#about a", "href") == "#run=b+%26+%23c&episode=2"
    page.evaluate("location.hash = 'run=a&episode=9&step=-4&update=x&show=y'")
    page.wait_for_selector("#sampled:has-text('Episode 9 is not among those on this page')")


def test_the_failures_are_all_there_or_counted(show, tmp_path):
    def run(name, fails):
        played = [episode(update=at // 100 + 1, seed=at, success=not fails(at)) for at in range(6000)]
        return write_run(tmp_path / name, updates([0.5] * 60), played, seed=len(name))

    page = show(run("few", lambda at: at % 463 == 7), run("many", lambda at: at % 5 < 2))
    page.select_option("#filter", "failures")
    assert texts(page, "#filter :checked, #sampled") == ["failures (13)", "Showing all failures (13)."]
    assert len(texts(page, "#list .bad")) == 13
    page.select_option("#update", "2")
    assert texts(page, "#sampled") == ["There are no failures among the episodes of update 2."]
    page.select_option("#update", "")
    page.select_option("#run", "many")
    shown = len(texts(page, "#list .bad"))
    assert texts(page, "#sampled") == [
        f"Showing {shown:,} of the 2,400 failures: the page has no room for the other {2400 - shown:,}."
    ]


def test_an_episode_without_a_defined_success_gets_no_verdict(show, tmp_path):
    played = [episode(has_success=False, **{"return": 0.4})]
    page = show(write_run(tmp_path / "run", updates([0.4], has_success=False), played))
    assert texts(page, "#list b, #verdict") == ["0.400", "return 0.400"]
    assert page.is_hidden("#filter")


def test_written_replies_of_version_0_1_and_a_history_that_grows(show, tmp_path):
    written = {"candidates": None, "tokens": [7, 8], "logprobs": [0.0, -0.69315]}
    dialogue = episode(
        step(**written, prompt="Q1 ", action="four", finished=True),
        step(**written, prompt=" Q2 ", action="six", finished=False, continues=True, snapshot={"low": 5}),
        step(**written, prompt="afresh", action="five", finished=True),
        final_observation="Right.",
    )
    page = show(write_run(tmp_path / "empty"), write_run(tmp_path / "run", [], [dialogue], seed=1))
    assert texts(page, "#conversation .text") == [
        "a hall",
        "four",
        "a hall",
        "six",
        "a hall",
        "five",
        "Right.",
    ]
    assert texts(page, ".message pre, .earned .bad") == ['{\n "low": 5\n}', "cut at the length limit"]
    assert page.get_attribute(".bars span:last-child", "title") == "token 8: 50.0%"
    for summary in page.locator(".earned summary").all():
        summary.click()
    page.wait_for_selector(".prompt:has-text('afresh')")
    assert texts(page, ".prompt") == ["Q1 ", "Q1 four Q2 ", "afresh"]
    page.select_option("#run", "empty")
    assert page.is_hidden("#viewer")
    assert texts(page, "#sampled")[0].startswith("No episode is logged")


def test_markup_and_escapes_stay_text(show, tmp_path):
    text, shown = MARKUP + ESCAPES, MARKUP + ESCAPES_SPELLED
    fields = dict.fromkeys(["observation", "action", "snapshot"], text)
    chosen = episode(step(**fields, prompt=text + "!", candidates=[text], probabilities=[1.0]), goal=text)
    call = {"function": {"name": text, "arguments": text}}
    said = {"messages": [{"role": text, "content": [{"type": "text", "text": text}]}], "rewards": {text: 1}}
    turn = reply(text, **said, message={"tool_calls": [call]}, broken_calls=[text])
    chat = episode(turn, group=1, goal=None, columns={text: text}, tools=[call])
    metrics = [{**line, text: line["update"]} for line in updates([0.0, 1.0])]
    odd = write_run(tmp_path / "<i>odd", metrics, [chosen, chat, chat], prompt={"system": MARKUP + "\x1b"})
    page = show(odd, write_run(tmp_path / "plain", prompt={"system": "plain"}))
    assert texts(page, "#columns dd, .message:not(.own) .role, #viewer .text") == [shown] * 5
    assert texts(page, ".message .call") == [f"calls {shown}({shown})", f"broken call {shown}"]
    assert (texts(page, "#columns dt")[0], texts(page, ".earned span")[1]) == (shown, f"{shown} 1")
    assert "<img src=x" in page.get_attribute(".token", "title")
    page.click("#list button:last-child")
    assert texts(page, "#goal, .picture, .chosen span:first-child, .observation") == [shown] * 4
    label = rf"prompt.system={MARKUP}\x1b"
    assert texts(page, "#curves .key")[0] == label
    assert texts(page, "figcaption b") == ["return", shown]
    page.focus(".small .plot")
    assert texts(page, "#tip > *") == [f"{shown} 2.000", "update 2 · 20 steps", f"{label}, run <i>odd"]
    assert texts(page, "#run option") == ["<i>odd", "plain"]
    assert (page.locator("img").count(), page.title()) == (0, "2 runs compared · sayso")

    page.set_viewport_size({"width": 390, "height": 700})
    for row in ("first", "last"):
        page.click(f"#list button:{row}-child")
        expect(page.locator("html")).to_have_js_property("scrollWidth", 390)  # once charts have shrunk
