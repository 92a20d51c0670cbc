"""Runs a detector over a dataset's pictures."""

from frcnn.datasets.catalog import Catalog
from frcnn.datasets.images import read_image
from frcnn.evaluation.classes import class_places, relabelled
from frcnn.evaluation.results import Results
from frcnn.inference.detector import Detector
from frcnn.terminal import Bar


def detect_in_catalog(
    detector: Detector, catalog: Catalog, *, tile: int | None = None, tile_overlap: float | None = None
) -> Results:
    """Everything down to the score floor, under the catalog's classes."""
    places = class_places(detector.classes, catalog.classes)
    by_image = {}
    with Bar("Detecting", total=len(catalog)) as bar:
        for index in range(len(catalog)):
            pixels = read_image(catalog.path(index), pixel_range=catalog.pixel_range)
            found = detector.detections(pixels, tile=tile, tile_overlap=tile_overlap)
            by_image[index] = found._replace(features=found.features[:, :0].clone())
            bar.advance()
    return relabelled(Results.from_detections(by_image), places)
