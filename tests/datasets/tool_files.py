"""Writers of the labelling tools' own formats. Each puts the labels of some scenes into a folder."""

import csv
import io
import json
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

from tests.datasets import exports as x


def boxes(some):
    return [(scene, *each) for scene in some for each in scene.objects]


def table(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def labelme_file(scene, shapes):
    size = {"imageHeight": scene.height, "imageWidth": scene.width}
    return {"version": "5.4.1", "flags": {}, "shapes": shapes, "imagePath": scene.name, "imageData": None, **size}


def labelme(folder, some):
    for scene in some:
        shapes = [  # drawn from the top right corner
            {"label": name, "points": [[x2, y1], [x1, y2]], "group_id": None, "shape_type": "rectangle"}
            for name, x1, y1, x2, y2 in scene.objects
        ]
        x.put(folder / f"{scene.stem}.json", labelme_file(scene, shapes))


def cvat_image(scene, extra="", shapes=None):
    shapes = shapes or "".join(
        f'<box label={quoteattr(name)} occluded="0" xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}" z_order="0"/>\n'
        for name, x1, y1, x2, y2 in scene.objects
    )
    return f'<image name={quoteattr(scene.name)} {extra} width="{scene.width}" height="{scene.height}">{shapes}</image>'


def cvat_file(images):
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations><version>1.1</version><meta/>{images}</annotations>'


def cvat(folder, some):
    x.put(folder / "annotations.xml", cvat_file("".join(map(cvat_image, some))))


def studio_values(scene):
    for name, x1, y1, x2, y2 in scene.objects:
        wide, high = 100 / scene.width, 100 / scene.height
        place = {"x": x1 * wide, "y": y1 * high, "width": (x2 - x1) * wide, "height": (y2 - y1) * high}
        yield place | {"rotation": 0, "rectanglelabels": [name]}


def studio_result(scene, value, kind="rectanglelabels"):
    size = {"original_width": scene.width, "original_height": scene.height}
    return {**size, "value": value, "from_name": "label", "to_name": "image", "type": kind}


def studio_task(scene, results=None):
    results = results or [studio_result(scene, value) for value in studio_values(scene)]
    image = f"/data/local-files/?d={quote(scene.name)}"
    return {"id": 1, "annotations": [{"result": results, "was_cancelled": False}], "data": {"image": image}}


def label_studio(folder, some):
    x.put(folder / "project-1-at-2024-05-01.json", [studio_task(scene) for scene in some])


def label_studio_min(folder, some):
    def task(scene):
        size = {"original_width": scene.width, "original_height": scene.height}
        regions = [value | size for value in studio_values(scene)]
        return {"img": f"s3://bucket/{scene.name}?signature=1", "annotation_id": 7, "label": regions}

    x.put(folder / "project-1-at-2024-05-01.json", list(map(task, some)))


def via_regions(scene):
    return [
        {
            "shape_attributes": {"name": "rect", "x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1},
            "region_attributes": {"animal": name},
        }
        for name, x1, y1, x2, y2 in scene.objects
    ]


def via_project(folder, some):
    images = {f"{scene.name}99": {"filename": scene.name, "size": 99, "regions": via_regions(scene)} for scene in some}
    x.put(folder / "via_project.json", {"_via_settings": {}, "_via_img_metadata": images, "_via_attributes": {}})


def via_one(folder, some):
    images = {each.name: {"filename": each.name, "regions": dict(enumerate(via_regions(each)))} for each in some}
    x.put(folder / "via_region_data.json", images)


def via_csv(folder, some):
    header = "filename,file_size,file_attributes,region_count,region_id,region_shape_attributes,region_attributes\n"
    rows = [
        (scene.name, 99, "{}", len(scene.objects), index, *map(json.dumps, region.values()))
        for scene in some
        for index, region in enumerate(via_regions(scene) or [{"shape": {}, "attributes": {}}])
    ]
    x.put(folder / "via_export_csv.csv", header + table(rows))


def create_ml_annotations(scene):
    return [
        {"label": name, "coordinates": {"x": (x1 + x2) / 2, "y": (y1 + y2) / 2, "width": x2 - x1, "height": y2 - y1}}
        for name, x1, y1, x2, y2 in scene.objects
    ]


def create_ml(folder, some):
    images = [{"imagefilename": scene.name, "annotation": create_ml_annotations(scene)} for scene in some]
    x.put(folder / "annotations.json", images)


def create_ml_of_labelimg(folder, some):
    for scene in some:
        x.put(folder / f"{scene.stem}.json", [{"image": scene.name, "annotations": create_ml_annotations(scene)}])


def tensorflow_csv(folder, some):
    rows = [(scene.name, scene.width, scene.height, *each) for scene in some for each in scene.objects or [[""] * 5]]
    x.put(folder / "_annotations.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\n" + table(rows))


def retinanet_csv(folder, some):
    rows = [(scene.name, *box, name) for scene in some for name, *box in scene.objects or [[""] * 5]]
    x.put(folder / "_annotations.csv", table(rows))


def open_images(folder, some):
    ids = {name: f"/m/0{index}" for index, name in enumerate(sorted({each[1] for each in boxes(some)}))}
    rows = [
        (each.stem, "xclick", ids[name], 1, x1 / each.width, x2 / each.width, y1 / each.height, y2 / each.height, 0)
        for each, name, x1, y1, x2, y2 in boxes(some)
    ]
    rows += [(scene.stem,) for scene in some if not scene.objects]
    header = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsGroupOf\n"
    x.put(folder / "annotations-bbox.csv", header + table(rows))
    x.put(folder / "class-descriptions-boxable.csv", table((id_, name) for name, id_ in ids.items()))


def kitti(folder, some):
    for scene in some:
        row = "{} 0.00 0 -0.20 {} {} {} {} 1.89 0.48 1.20 1.84 1.47 8.41 0.01\n"
        x.put(folder / f"{scene.stem}.txt", "".join(row.format(*each) for each in scene.objects))


def dota(folder, some):
    for scene in some:
        rows = (f"{x1} {y1} {x2} {y1} {x2} {y2} {x1} {y2} {name} 0\n" for name, x1, y1, x2, y2 in scene.objects)
        x.put(folder / f"{scene.stem}.txt", "imagesource:GoogleEarth\ngsd:0.14\n" + "".join(rows))


def supervisely_file(scene, objects):
    return {"description": "", "tags": [], "size": {"height": scene.height, "width": scene.width}, "objects": objects}


def supervisely(folder, some):
    for scene in some:
        objects = [
            {"classTitle": name, "geometryType": "rectangle", "points": {"exterior": [[x1, y1], [x2 - 1, y2 - 1]]}}
            for name, x1, y1, x2, y2 in scene.objects
        ]
        x.put(folder / f"{scene.name}.json", supervisely_file(scene, objects))


WRITERS = {
    write.__name__: write
    for write in (
        *(labelme, cvat, label_studio, label_studio_min, via_project, via_one, via_csv, create_ml),
        *(create_ml_of_labelimg, tensorflow_csv, retinanet_csv, open_images, kitti, dota, supervisely),
    )
}
