import numpy as np
import pytest

from frcnn.data.object_sizes import cap_misfits, size_misfits
from tests.data.test_tiles import labelled
from tests.datasets import exports as x


def test_each_warning_goes_away_with_the_setting_that_it_names(tmp_path):
    crowd = tuple(("cat", 4 * (n % 15), 4 * (n // 15), 4 * (n % 15) + 3, 4 * (n // 15) + 3) for n in range(120))
    x.put_voc(tmp_path, tmp_path, [scene._replace(objects=crowd) for scene in x.ALL])
    train = x.load(tmp_path).splits["train"]
    model = {"min_size": 64, "max_size": 128, "anchor_sizes": [[32], [64], [128]], "max_detections": 100}

    def misfits():
        return size_misfits(train, model, None) + cap_misfits(train, model["max_detections"])

    for key in ("min_size", "anchor_sizes", "max_detections"):
        assert str(misfits()[0]).partition("Use ")[2].strip("'").startswith(f"model.{key}=")
        model |= {name.removeprefix("model."): value for name, value in misfits()[0].remedy.items()}
    assert misfits() == []


@pytest.mark.parametrize("seed", range(30))
def test_a_tiny_class_among_many_larger_objects_is_named_and_the_advice_solves_it(seed):
    random = np.random.default_rng(seed)
    height, min_size = int(random.integers(800, 5000)), int(random.choice([224, 448, 800]))
    tile = int(height * 0.9) if seed % 3 == 0 else None
    sides = random.uniform(1, 6 * height * 0.9 / min_size, 12)
    objects = [(0, 0, 0, height / 8, height / 8)] * 400 + [(1, 0, 0, side, side) for side in sides]
    train = labelled([objects], (height, height * 3 // 2))
    model = {"min_size": min_size, "max_size": 2 * min_size, "anchor_sizes": [[32, 48], [64, 128]]}
    misfits = size_misfits(train, model, tile)
    assert "(rare: 12 of 12;" in str(misfits[0])
    remedy = {key.partition(".")[2]: value for misfit in misfits for key, value in misfit.remedy.items()}
    assert size_misfits(train, model | remedy, remedy.get("tile", tile)) == []
