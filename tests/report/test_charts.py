"""The curves, in a real Chromium."""

import pytest
from written_runs import episode, evaluation, texts, updates, write_run

pytestmark = pytest.mark.slow


def drawn_texts(page, metric=""):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.eval_on_selector_all(f"figure{metric} canvas", "all => all.flatMap((canvas) => canvas.texts)")


def centre(page, selector):
    box = page.locator(selector).bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


@pytest.mark.parametrize("width", [1280, 390])
def test_long_ticks_are_drawn_whole(show, tmp_path, width):
    ends = {
        "lr": (1.8e-6, 1.95e-6),
        "env/a": (-0.000125, -0.000124),
        "env/b": (-123456.0, -98765.0),
        "env/c": (0, 3e12),
    }
    metrics = updates([-0.00125, -0.0013], steps=1_234_567)
    metrics = [line | {name: pair[at] for name, pair in ends.items()} for at, line in enumerate(metrics)]
    page = show(write_run(tmp_path / "run", metrics))
    page.set_viewport_size({"width": width, "height": 800})
    drawn = drawn_texts(page)
    assert [each for each in drawn if not each["inside"]] == []
    assert {"1.85e−06", "−1.245e−04", "−110000", "2e+12", "−0.00128", "2M"} <= {
        each["text"] for each in drawn
    }


def test_the_curves_follow_the_colour_scheme(show, tmp_path):
    page = show(write_run(tmp_path / "run", updates([0.0, 1.0])))
    for scheme, paper, ink in [
        ("dark", "rgb(16, 19, 25)", "#98a1b3"),
        ("light", "rgb(245, 246, 248)", "#646c7e"),
    ]:
        page.emulate_media(color_scheme=scheme)
        assert {each["colour"] for each in drawn_texts(page)} == {ink}
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == paper


@pytest.fixture
def page(show, tmp_path):
    played = [episode(update=update, seed=seed) for update in (1, 2, 4) for seed in range(update)]
    results = [evaluation(0, 0.2), evaluation(4, 0.8)]
    return show(write_run(tmp_path / "run", updates([0.1, 0.3, 0.5, 0.7]), played, results))


def test_the_keyboard_reads_each_point_and_opens_its_episodes(page):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        return texts(page, "#tip > *")

    assert press("Tab", "Tab") == ["return 0.700", "update 4 · 40 steps"]
    assert press("ArrowDown", "ArrowLeft") == [
        "return 0.200",
        "95% interval: 0.100 to 0.300",
        "update 0 · 0 steps",
        "evaluation during training",
    ]
    assert press("ArrowUp", "ArrowLeft", "ArrowRight") == ["return 0.300", "update 2 · 20 steps"]
    press("Enter")
    assert texts(page, "#sampled") == ["Showing all episodes of update 2 (2)."]
    assert (page.evaluate("document.activeElement.id"), page.is_hidden("#tip")) == ("viewer", True)
    page.focus("[data-metric=return] .plot")
    press("ArrowRight", "Enter")
    assert texts(page, "#sampled") == ["No episode ended in update 3. Showing all episodes of update 4 (4)."]


def test_the_mouse_and_a_finger_read_a_point_and_open_its_episodes(page):
    page.focus("[data-metric=return] .plot")
    page.keyboard.press("Home")
    first = centre(page, ".marker")
    page.keyboard.press("End")
    last = centre(page, ".marker")
    page.mouse.move(*first)
    assert (texts(page, "#tip > *"), page.is_visible("#tip")) == (
        ["return 0.100", "update 1 · 10 steps"],
        True,
    )
    page.touchscreen.tap(*last)
    assert texts(page, "#tip b, #update :checked") == ["0.700", "all updates"]
    page.touchscreen.tap(*last)
    assert texts(page, "#update :checked") == ["update 4"]
    page.evaluate("scrollTo(0, 0)")
    page.mouse.click(*first)
    assert texts(page, "#update :checked, #about") == ["update 1", "update 1 · seed 0 · link"]
