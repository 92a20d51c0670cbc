"""Names for a checkpoint's classes, of which the file holds only the number."""

from collections.abc import Sequence
from typing import NamedTuple

from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

from frcnn.datasets.catalog import Catalog
from frcnn.errors import UserError
from frcnn.legacy.source import Source


class Classes(NamedTuple):
    names: Sequence[str]
    ids: Sequence[int | str]
    origin: str


_VOC_NAMES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
_COCO_NAMES = dict(enumerate(FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]))
_COCO_NAMES = {number: name for number, name in _COCO_NAMES.items() if number and name != "N/A"}
_BY_COUNT = {
    20: Classes(_VOC_NAMES, range(1, 21), "PASCAL VOC's"),
    80: Classes(list(_COCO_NAMES.values()), list(_COCO_NAMES), "COCO's"),
}
_ASK_FOR_LIST = "List them in the order of the old dataset class, as in 'classes=[cat,dog]' or classes=FILE.txt"


def choose_classes(source: Source, *, listed: Sequence[str] | None, data: Catalog | None) -> Classes:
    """From a list, else from the data, else VOC's or COCO's by count."""
    count, usual = source.num_classes, _BY_COUNT.get(source.num_classes)
    if listed is not None:
        names = listed[1:] if len(listed) == count + 1 and "background" in listed[0].lower() else listed
        if len(names) != count or len(set(names)) != count:
            raise UserError(
                f"{source.file} has {count} classes besides the background, but {len(set(names))} different "
                f"names are given.\n{_ASK_FOR_LIST}."
            )
        ids = dict(zip(data.classes, data.class_ids, strict=True)) if data else {}
        known = all(name in ids for name in names)
        return Classes(names, [ids[name] for name in names] if known else range(1, count + 1), "as listed")
    if data is not None and len(data.classes) == count:
        if usual is None or set(data.classes) != set(usual.names):
            return Classes(data.classes, data.class_ids, "from the data; if the old order differs, give classes=[...]")
    elif data is not None and (usual is None or not set(data.classes) <= set(usual.names)):
        raise UserError(
            f"{source.file} has {count} classes, but the data has {len(data.classes)}.\n{_ASK_FOR_LIST}, or give the "
            "data that it was trained on. To fine-tune on other data, import without it and use weights=FILE.ckpt."
        )
    if usual is None:
        raise UserError(
            f"{source.file} has {count} classes and does not name them.\n{_ASK_FOR_LIST}, or give data.root=DIR."
        )
    return usual
