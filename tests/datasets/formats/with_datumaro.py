"""Run by Datumaro's own Python: imports each dataset of a list, and exports it again in each of CVAT's formats."""

import json
import sys
from pathlib import Path

import datumaro

EXPORTS = {"coco_instances": {}, "voc": {"label_map": "source"}, "yolo": {}, "cvat": {}}


def boxes_of(item, names):
    return [[names[box.label].name, *map(float, box.points)] for box in item.annotations]


for path, kind, out in json.loads(sys.argv[1]):
    dataset = datumaro.Dataset.import_from(path, kind)
    names = dataset.categories()[datumaro.AnnotationType.label]
    seen = [[item.id, item.subset, boxes_of(item, names)] for item in dataset]
    for name, options in EXPORTS.items():
        dataset.export(f"{out}/{name}", name, save_media=True, **options)
    Path(out, "seen.json").write_text(json.dumps(seen))
