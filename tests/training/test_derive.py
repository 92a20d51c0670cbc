import dataclasses

import numpy as np
import pytest

from benchmarks.contenders import train_config
from frcnn.config.settings import TrainSettings
from frcnn.datasets.dataset import open_dataset
from frcnn.inference.pipeline import build_model
from frcnn.training.derive import derive_settings, with_validation_interval
from tests.data import test_tiles


def settings_of(*overrides):
    return TrainSettings(train_config("model.max_detections=auto", *overrides))


@pytest.fixture
def labelled(shapes):
    """Eight 640×480 images whose objects all have one side."""
    catalog = open_dataset({"root": str(shapes)}).splits["train"]

    def with_side(side):
        boxes = np.tile([0.0, 0, side, side], (len(catalog.boxes), 1))
        return dataclasses.replace(catalog, boxes=boxes, sizes=np.tile([480, 640], (len(catalog), 1)))

    return with_side


@pytest.mark.parametrize(
    ("side", "min_size", "strides"),
    [(6, 448, [8, 16]), (39, 320, [8, 16]), (100, 224, [8, 16]), (450, 224, [8, 16, 32])],
)
def test_size_pyramid_and_anchors_follow_the_objects(labelled, side, min_size, strides):
    config = settings_of("model=resnet18_lite")
    model = config.updated(derive_settings(config, labelled(side))).model
    assert (model.min_size, model.strides) == (min_size, strides)
    assert np.abs(np.log(np.array(model.anchor_sizes) / (side * min_size / 480))).min() < np.log(1.5)
    body = build_model(model, 3, load_pretrained=False).backbone.body
    assert sum(any(p.requires_grad for p in stage.parameters()) for stage in body.children()) == 2


def test_what_the_user_gives_stands_and_the_rest_follows_it(labelled):
    config = settings_of("model.min_size=960", "trainer.max_epochs=3")
    derived = derive_settings(config, labelled(100))
    assert not {"model.min_size", "trainer.max_epochs"} & derived.keys()
    assert (derived["model.max_size"], derived["model.strides"]) == (1280, [8, 16, 32])
    four_levels = settings_of("model.anchor_sizes=[[16],[32],[64],[128]]")
    assert derive_settings(four_levels, labelled(20))["model.strides"] == [8, 16, 32]


def test_fewer_images_get_more_epochs(labelled):
    few = labelled(50)
    many = few.select(np.arange(4000) % len(few))
    assert [derive_settings(settings_of(), each)["trainer.max_epochs"] for each in (few, many)] == [40, 6]


@pytest.mark.parametrize(
    ("classes", "keys", "epochs"),
    [
        (("valve", "rivet", "gasket"), [], [40, 6]),
        (("valve", "car", "bus"), [], [18, 5]),
        (("truck", "car", "bus"), [], [6, 5]),
        (("truck", "car", "bus"), ["model.vit.pretrained_heads=false"], [40, 6]),
    ],
)
def test_classes_that_the_heads_know_get_fewer_epochs(labelled, classes, keys, epochs):
    catalog = dataclasses.replace(labelled(100), classes=classes)
    sizes = (catalog.select(np.arange(count) % len(catalog)) for count in (32, 1000))
    assert [derive_settings(settings_of(*keys), each)["trainer.max_epochs"] for each in sizes] == epochs


@pytest.mark.parametrize(("classes", "epochs"), [(1, 5), (12, 9), (80, 10)])
def test_more_classes_get_more_epochs(labelled, classes, epochs):
    few = labelled(50)
    many = dataclasses.replace(few.select(np.arange(500) % len(few)), classes=tuple(map(str, range(classes))))
    assert derive_settings(settings_of(), many)["trainer.max_epochs"] == epochs


def test_the_fpn_presets_derive_nothing_of_their_network(labelled):
    assert derive_settings(settings_of("model=resnet50_fpn"), labelled(50)).keys() == {
        "trainer.max_epochs",
        "data.tile",
        "model.max_detections",
    }


def test_weights_bring_their_pyramid_and_anchors(labelled, trained_run):
    config = settings_of("model=resnet18_lite").updated({"weights": str(trained_run / "checkpoints" / "best.ckpt")})
    derived = derive_settings(config, labelled(450))
    assert (derived["model.strides"], derived["model.anchor_sizes"]) == ([8], [[16], [32]])


def test_weights_bring_their_scale_unless_another_is_asked_for(trained_run):
    config = settings_of("model=resnet18_lite").updated({"weights": str(trained_run / "checkpoints" / "best.ckpt")})

    def scale(changes):
        settings = config.updated(changes)
        settings = settings.updated(derive_settings(settings, with_a_class_of(7, 7)))
        return settings.model.min_size, settings.model.max_size, settings.data.tile

    assert scale({}) == scale({"data.tile": None}) == (64, 96, None)
    assert scale({"model.min_size": 180}) == (180, 320, None)
    assert scale({"data.tile": 320}) == (448, 448, 320)


def with_a_class_of(width, height, size=(720, 1280)):
    """Such objects are 2% of all."""
    return test_tiles.labelled([[(0, 0, 0, 60, 60)] * 49 + [(1, 0, 0, width, height)]] * 10, size)


@pytest.mark.parametrize(
    ("side", "size", "input_side"), [(7, (720, 1280), 10), (12, (3648, 5472), 12), (60, (3648, 5472), 20)]
)
def test_tiles_are_derived_at_the_scale_of_the_smallest_class(side, size, input_side):
    derived = derive_settings(settings_of(), with_a_class_of(side, side, size))
    resized = side * derived["model.min_size"] / derived["data.tile"]
    assert resized == pytest.approx(input_side, rel=0.05)
    assert derived["model.anchor_sizes"][0][0] == pytest.approx(resized, abs=1)


@pytest.mark.parametrize(
    ("side", "size", "given"),
    [(30, (720, 1280), ()), (7, (480, 640), ()), (7, (720, 1280), ("model.min_size=448",))],
    ids=["ordinary objects", "hardly shrunk", "size given"],
)
def test_no_tiles_are_derived(side, size, given):
    assert derive_settings(settings_of(*given), with_a_class_of(side, side, size))["data.tile"] is None


@pytest.mark.parametrize(("height", "ratios"), [(80, [0.5, 1, 2]), (5, [0.12, 0.25, 0.5, 1]), (160, [1, 2, 4])])
def test_anchor_ratios_reach_every_classs_shape(height, ratios):
    assert derive_settings(settings_of(), with_a_class_of(40, height))["model.anchor_ratios"] == pytest.approx(
        ratios, abs=0.011
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["road-traffic", "vehicles", "bccd", "chess", "raccoon", "football"])
def test_of_the_public_datasets_only_football_needs_tiles(real_data, name):
    train = open_dataset({"root": str(real_data / name)}, splits=("train",)).splits["train"]
    assert (derive_settings(settings_of(), train)["data.tile"] is not None) == (name == "football")


@pytest.mark.parametrize(("side", "min_size"), [(50, 96), (13, 192)])
def test_small_images_are_enlarged_only_for_small_objects(labelled, side, min_size):
    catalog = labelled(side)
    small = dataclasses.replace(catalog, sizes=catalog.sizes // 5)
    assert derive_settings(settings_of(), small)["model.min_size"] == min_size


@pytest.mark.parametrize(("objects", "cap"), [(3, 100), (50, 100), (51, 200), (340, 700)])
def test_the_cap_on_detections_has_room_for_the_most_crowded_image(objects, cap):
    catalog = test_tiles.labelled([[(0, 0, 0, 60, 60)] * count for count in (2, objects)], (480, 640))
    assert derive_settings(settings_of(), catalog)["model.max_detections"] == cap


def test_the_accurate_recipe_is_longer_and_larger_only_for_small_objects(labelled):
    small, large = (derive_settings(settings_of("experiment=accurate"), labelled(side)) for side in (6, 100))
    assert (small["model.min_size"], large["model.min_size"], large["trainer.max_epochs"]) == (640, 224, 60)


@pytest.mark.parametrize(
    ("train", "keys", "epochs"),
    [
        (8, [], 2),
        (2, [], 8),
        (2, ["trainer.check_val_every_n_epoch=1"], 1),
        (2, ["+trainer.val_check_interval=0.5"], 1),
    ],
)
def test_short_epochs_are_validated_less_often(labelled, train, keys, epochs):
    images = labelled(50)
    settings = with_validation_interval(settings_of("data.tile=null", *keys), images.select(np.arange(train)), images)
    assert settings.trainer.check_val_every_n_epoch == epochs
