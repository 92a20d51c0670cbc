"""The page in Chromium, which must be installed."""

import json
import re
import shutil

import pytest
from PIL import Image, ImageColor

from frcnn.reporting.drawing import class_colour
from tests.serving.harness import BOXES, HEIGHT, ODD, WIDTH, ColourFinder, picture, serving

pytestmark = pytest.mark.slow
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

SCREENS = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {
        "viewport": {"width": 360, "height": 740},
        "is_mobile": True,
        "has_touch": True,
        "device_scale_factor": 2,
    },
}
PHOTO = {"name": "<i>phone.jpg", "mimeType": "image/jpeg", "buffer": picture("JPEG", rotated=True)}
SCAN = {"name": "scan.tif", "mimeType": "image/tiff", "buffer": picture("TIFF")}


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, request):
    with browser.new_context(**SCREENS[getattr(request, "param", "desktop")]) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []


def opened(page, url, *files):
    page.goto(url)
    expect(page.get_by_role("button", name="Choose images")).to_be_visible()
    page.set_input_files("#files", files)
    return page.get_by_role("status")


def has_box(image, name):
    """Whether the class's colour lies on the lower edge of its box."""
    x1, _, x2, y2 = (value * image.width / WIDTH for value in BOXES[name])
    colour = ImageColor.getrgb(class_colour(list(BOXES).index(name)))
    edge = [image.convert("RGB").getpixel(((x1 + x2) // 2, round(y2) + step)) for step in range(-3, 3)]
    return any(pixel == pytest.approx(colour, abs=45) for pixel in edge)


@pytest.mark.parametrize("page", SCREENS, indirect=True)
def test_boxes_follow_the_controls_without_a_request(page, url, tmp_path):
    def drawn():
        page.locator(".picture").screenshot(path=tmp_path / "picture.png")
        return [name for name in BOXES if has_box(Image.open(tmp_path / "picture.png"), name)]

    requested = []
    page.on("request", lambda request: requested.append(request.url))
    status = opened(page, url, PHOTO)
    expect(status).to_have_text("2 objects in 1 image")
    expect(page.locator("figcaption")).to_have_text(f"<i>phone.jpg red 1, {ODD} 1")
    expect(page.locator("#classes label")).to_have_text(["red 1", f"{ODD} 1", "blue 0"])
    assert drawn() == ["red", ODD]
    page.screenshot(path=tmp_path / "page.png", full_page=True)
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]

    page.get_by_label("Threshold").fill("0.2")
    assert drawn() == ["red", ODD, "blue"]
    page.get_by_role("checkbox", name=ODD).uncheck()
    assert drawn() == ["red", "blue"]
    page.get_by_role("button", name="Reset").click()
    assert drawn() == ["red"]
    paths = [each.removeprefix(url) for each in requested if not each.startswith("data:")]
    assert paths == ["/", "/page.js", "/model", "/detect?threshold=0&preview=true"]


def test_the_keyboard_alone_reaches_the_downloads(page, url):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    page.on("filechooser", lambda _: None)  # now, since a key press does not wait for the browser to intercept it
    status = opened(page, url)
    with page.expect_file_chooser() as chooser:
        press("Tab", "Enter")
    chooser.value.set_files([PHOTO])
    expect(status).to_have_text("2 objects in 1 image")
    press("Tab", "Home", "Tab", "Tab", "Space")  # the slider to 0, and red off
    with page.expect_download() as image:
        press("Tab", "Tab", "Tab", "Enter")
    with page.expect_download() as text:
        press("Tab", "Enter")

    drawn, line = Image.open(image.value.path()), json.loads(text.value.path().read_text())
    assert drawn.size == (WIDTH, HEIGHT)
    assert [name for name in BOXES if has_box(drawn, name)] == [ODD, "blue"]
    assert list(line) == ["source", "frame", "time", "width", "height", "detections"]
    assert [each["label"] for each in line["detections"]] == [ODD, "blue"]


@pytest.mark.parametrize("event", ["drop", "paste"])
def test_an_image_can_be_dropped_or_pasted(page, url, event):
    status = opened(page, url)
    script = """([kind, bytes]) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], "a.png"));
        const options = { bubbles: true, dataTransfer: data, clipboardData: data };
        document.body.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options));
    }"""
    page.evaluate(script, [event, list(picture())])
    expect(status).to_have_text("2 objects in 1 image")


@pytest.mark.parametrize("page", ["phone"], indirect=True)
def test_a_phone_offers_its_camera(page, url):
    status = opened(page, url)
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Take a photo").tap()
    assert chooser.value.element.get_attribute("capture") == "environment"
    chooser.value.set_files([PHOTO])
    expect(status).to_have_text("2 objects in 1 image")


def test_work_and_errors_are_shown_in_words(page, tmp_path):
    network = ColourFinder()
    network.gate.clear()
    with serving(network) as url:
        status = opened(page, url, PHOTO, {"name": "notes.jpg", "mimeType": "image/jpeg", "buffer": b"text"}, SCAN)
        expect(status).to_have_text("Working: 3 images to go")
        network.gate.set()
        expect(status).to_have_text("4 objects in 2 images")
        expect(page.get_by_role("alert")).to_have_text(re.compile("damaged or not an image"))
        page.screenshot(path=tmp_path / "page.png", full_page=True)
    page.set_input_files("#files", [PHOTO])
    expect(page.get_by_role("alert").first).to_have_text(re.compile("The server does not answer"))


def test_the_token_is_typed_or_comes_with_the_link(page):
    with serving(token="right") as url:
        page.goto(url)
        page.get_by_label("Token").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("The token is wrong.")
        expect(opened(page, f"{url}/#token=right", PHOTO)).to_have_text("2 objects in 1 image")
        assert page.url == f"{url}/"
