import os
import shutil

import pytest

from sayso.report import write_report

# Notes each text that is drawn on a canvas, with its colour and whether all of it is inside.
NOTE_DRAWN_TEXT = """
const { fillText, clearRect } = CanvasRenderingContext2D.prototype;
CanvasRenderingContext2D.prototype.clearRect = function (...box) {
  this.canvas.texts = [];
  clearRect.apply(this, box);
};
CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
  const size = this.measureText(text), at = this.getTransform().transformPoint({ x, y });
  const inside = at.x >= size.actualBoundingBoxLeft && at.x + size.actualBoundingBoxRight <= this.canvas.width
    && at.y >= size.actualBoundingBoxAscent && at.y + size.actualBoundingBoxDescent <= this.canvas.height;
  this.canvas.texts.push({ text, inside, colour: this.fillStyle });
  fillText.call(this, text, x, y);
};
"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        # Chromium's sandbox refuses to run as root.
        yield driver.chromium.launch(executable_path=chromium, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, which must neither complain nor ask for anything but itself."""
    tab, problems, requests = browser.new_page(offline=True, has_touch=True), [], set()
    tab.add_init_script(NOTE_DRAWN_TEXT)
    tab.on("pageerror", lambda error: problems.append(error))
    tab.on("console", lambda message: problems.append(message.text))
    tab.on("request", lambda request: requests.add(request.url))
    address = (tmp_path / "page.html").as_uri()

    def open_report(*runs):
        write_report(runs, tmp_path / "page.html")
        tab.goto("about:blank")
        tab.goto(address)
        return tab

    yield open_report
    tab.close()
    assert (problems, requests) == ([], {address})
