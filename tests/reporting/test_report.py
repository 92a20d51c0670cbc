import dataclasses
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from frcnn.evaluation.metrics import score, with_details
from frcnn.reporting import gallery
from frcnn.reporting.report import write_report
from frcnn.reporting.summary import class_table, headline
from tests.evaluation.cases import catalog_of, random_case, results_of, truth_as_results

HISTORY = [{"epoch": 1, "step": 10, "loss": 1.0, "AP": None}, {"epoch": 2, "step": 20, "loss": 0.5, "AP": 0.3}]


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts += [text.strip()] if text.strip() else []

    @property
    def pictures(self):
        return [attributes["alt"] for tag, attributes in self.tags if tag == "img"]


def report(folder, catalog, results, history=()):
    metrics = catalog and with_details(score(catalog, results, max_detections=100), catalog, results)
    write_report(
        folder / "r.html", catalog=catalog, results=results, metrics=metrics, history=history, title="<run>", about={}
    )
    return Page(folder / "r.html")


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    names = ("<script>alert(1)</script>", '$\\frac{ "猫" {{7*7}}')
    picture = tmp_path / "<b onclick=x>&amp;.png"
    Image.new("RGB", (400, 400)).save(picture)
    catalog = catalog_of([[(0, 0, 0, 50, 50), (1, 100, 0, 150, 50)]], classes=names, paths=[picture])
    page = report(tmp_path, catalog, results_of((0, 0, 100, 0, 150, 50, 0.9), (0, 0, 0, 0, 50, 50, 0.8)), HISTORY)

    assert {*names, picture.name, "<run>"} <= set(page.texts)
    assert not {"script", "link", "a", "run"} & {tag for tag, _ in page.tags}
    assert all(attributes["src"].startswith("data:") for _, attributes in page.tags if "src" in attributes)
    assert {"loss by step", "validation AP by step", "precision-recall curves", "truth", "detections"} <= {
        *page.pictures
    }
    row = page.texts.index(names[0], page.texts.index("Classes"))
    assert page.texts[row + 1 : row + 8] == ["1", "2", "0.500", "0.500", "0.500", "0.500", "1.000"]


@pytest.mark.parametrize(
    ("truth", "perfect", "expected"),
    [
        ([(0, 0, 0, 50, 50)], True, "No image has a mistake"),
        ([(0, 0, 0, 50, 50)], False, "there are no detections"),
        ([], False, "no labelled objects"),
    ],
)
def test_the_extremes_are_explained(tmp_path, truth, perfect, expected):
    catalog = catalog_of([truth], classes=["only"], is_voc=True)
    page = report(tmp_path, catalog, truth_as_results(catalog) if perfect else results_of())
    assert expected in " ".join(page.texts)


def test_a_run_without_validation_gets_its_loss_curve(tmp_path):
    assert report(tmp_path, None, None, HISTORY[:1]).pictures == ["loss by step"]


@pytest.mark.slow
def test_the_page_stays_under_10_mb_at_the_size_of_coco(tmp_path):
    noise = tmp_path / "noise.png"
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (640, 640, 3), np.uint8)).save(noise)
    catalog, results = random_case(0, classes=80, images=5000)
    catalog = dataclasses.replace(catalog, paths=np.array([bytes(noise)] * 5000))
    assert report(tmp_path, catalog, results, HISTORY).pictures.count("truth") == 8
    assert (tmp_path / "r.html").stat().st_size < 10e6


def test_tiny_mistakes_are_shown_enlarged(tmp_path):
    Image.new("RGB", (400, 400)).save(tmp_path / "a.png")
    objects = [(0, 0, 0, 200, 200), (1, 300, 300, 304, 304)]
    catalog = catalog_of([objects], classes=("pitch", "ball"), paths=[tmp_path / "a.png"])
    page = report(tmp_path, catalog, results_of((0, 1, 350, 10, 354, 14, 0.9)))
    assert "ball: not found" in page.texts
    assert "pitch: not found" not in page.texts
    assert "enlarged" in page.pictures


@pytest.mark.parametrize(("seed", "cap"), [(0, 100), (1, 2)])
def test_the_pages_figures_agree_with_each_other_and_with_the_terminal(tmp_path, seed, cap):
    catalog, results = random_case(seed)
    metrics = with_details(score(catalog, results, max_detections=cap), catalog, results)
    write_report(tmp_path / "r.html", catalog=catalog, results=results, metrics=metrics, history=[], title="", about={})
    texts = Page(tmp_path / "r.html").texts
    assert set(re.findall(r"\d\.\d+", headline(metrics) + class_table(metrics))) <= set(texts)

    kinds = ("wrong class", "poor location", "duplicate", "background", "missed")
    lost = [float(texts[texts.index(kind) + 1]) for kind in kinds]
    assert sum(lost) + float(texts[texts.index("AP50") - 1]) == pytest.approx(1)
    not_found = re.search(r"Of the (\d+) objects not found", " ".join(texts))[1]
    assert int(not_found) == sum(map(int, re.findall(r": (\d+) not found", " ".join(texts))))


@pytest.mark.parametrize(("side", "decoded"), [(1000, 640), (8, 2560)], ids=["large mistake", "tiny mistake"])
def test_a_large_photo_is_decoded_only_as_finely_as_it_is_shown(tmp_path, monkeypatch, side, decoded):
    Image.new("RGB", (2560, 1280)).save(tmp_path / "a.jpg")
    read, widths = gallery.read_pil_image, []

    def recording(*arguments, **options):
        image = read(*arguments, **options)
        widths.append(image.width)
        return image

    monkeypatch.setattr(gallery, "read_pil_image", recording)
    report(tmp_path, catalog_of([[(0, 0, 0, side, side)]], paths=[tmp_path / "a.jpg"], size=(1280, 2560)), results_of())
    assert widths == [decoded]
