import re
import struct
import sys
import time
import zlib

import numpy as np
import pytest
from PIL import Image

from frcnn.datasets import inspection
from frcnn.datasets.findings import Kind
from frcnn.datasets.headers import read_header
from frcnn.datasets.images import ImageError, read_image, read_pil_image, to_rgb_tensor
from frcnn.errors import UserError
from tests.datasets import exports as x

BOX = (8, 16, 24, 40)
UPRIGHT = Image.new("RGB", (96, 64))
UPRIGHT.paste("white", BOX)
TO_STORED = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, 3),
}


def stored(orientation):
    return Image.fromarray(TO_STORED.get(orientation, TO_STORED[1])(np.asarray(UPRIGHT)))


def save(file, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored(orientation).save(file, exif=exif)
    return file


def white_box(picture):
    return picture.convert("L").point(lambda value: 255 * (value > 128)).getbbox()


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_every_orientation_is_read_upright(suffix, tmp_path):
    for orientation in (*TO_STORED, *((0, 9, 65535) if suffix != "tif" else ())):
        file = save(tmp_path / f"{orientation}.{suffix}", orientation)
        assert white_box(read_pil_image(file)) == BOX, orientation
        assert read_header(str(file))[:2] == read_image(file).shape[1:] == (64, 96), orientation
        with Image.open(file) as image:
            assert to_rgb_tensor(image).equal(read_image(file)), orientation
        assert to_rgb_tensor(read_pil_image(file)).equal(read_image(file)), "turned twice"


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_damaged_exif_leaves_the_picture_as_stored(tmp_path):
    UPRIGHT.save(tmp_path / "a.jpg", exif=b"Exif\0\0MM\0*\0\0\0\x08\xff\xffnonsense")
    assert white_box(read_pil_image(tmp_path / "a.jpg")) == BOX
    assert read_header(str(tmp_path / "a.jpg"))[:3] == (64, 96, 1)


@pytest.mark.parametrize("drawn", ["upright", "unrotated"])
def test_labels_end_on_their_object_in_every_orientation(drawn, tmp_path):
    for orientation in TO_STORED if drawn == "upright" else (1, 5, 6, 7, 8):
        save(tmp_path / f"{orientation}.jpg", orientation)
        seen = UPRIGHT if drawn == "upright" else stored(orientation)
        x.put(tmp_path / f"{orientation}.xml", x.voc(x.Scene("", *seen.size, (("cat", *white_box(seen)),))))
    dataset = x.load(tmp_path)
    assert {(*each[1:3], *each[3]) for each in x.contents(*dataset.splits.values())} == {(96, 64, ("cat", *BOX))}
    assert len(x.found(dataset, Kind.UNROTATED_LABELS)) == (0 if drawn == "upright" else 4)


def test_an_unrotated_size_is_overruled_by_boxes_that_only_fit_upright(tmp_path):
    for name, box in (("upright", (70, 10, 90, 30)), ("unrotated", white_box(stored(6))), ("unsure", BOX)):
        save(tmp_path / f"{name}.jpg", 3 if name == "unsure" else 6)
        size = (96, 64) if name == "unsure" else (64, 96)
        x.put(tmp_path / f"{name}.xml", x.voc(x.Scene("", *size, (("cat", *box),))))
    dataset = x.load(tmp_path)
    assert [each[3][0][1:] for each in x.contents(*dataset.splits.values())] == [BOX, BOX, (70, 10, 90, 30)]
    assert x.found(dataset, Kind.UNCERTAIN_ORIENTATION) == ["unsure.xml"]


@pytest.mark.parametrize(
    ("name", "mode", "file_format"),
    [
        ("a.JPG", "L", "JPEG"),
        ("a.jpeg", "CMYK", "JPEG"),
        ("a.jpg", "RGBA", "PNG"),
        ("a.png", "P", "PNG"),
        ("a.png", "LA", "PNG"),
        ("a.png", "1", "PNG"),
        ("a.WebP", "RGB", "WEBP"),
        ("a.bmp", "RGB", "BMP"),
        ("a.tiff", "CMYK", "TIFF"),
    ],
)
def test_any_mode_becomes_rgb_and_truncation_shows_in_the_header(name, mode, file_format, tmp_path):
    file = tmp_path / name
    UPRIGHT.convert(mode).save(file, file_format)
    assert (read_image(file) - to_rgb_tensor(UPRIGHT).float()).abs().mean() < 2
    assert read_header(str(file))[:2] == (64, 96)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
    for read in (read_image, read_header):
        with pytest.raises(ImageError, match=name):
            read(str(file))


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2"), ("a.tif", "<i4")])
def test_sixteen_bits_are_scaled(name, dtype, tmp_path):
    Image.fromarray(np.array([[0, 257, 32896, 65535]], dtype=dtype)).save(tmp_path / name)
    assert read_image(tmp_path / name)[:, 0].tolist() == [[0, 1, 128, 255]] * 3


def test_data_after_the_end_of_a_jpeg_is_no_truncation(tmp_path):
    assert read_header(str(x.put(tmp_path / "a.jpg", x.jpeg(x.VAL[0]) + b"\0" * 9000))).width == x.VAL[0].width


@pytest.mark.parametrize("orientation", [1, 6])
def test_reduced_decoding_stays_above_the_wanted_size(orientation, tmp_path):
    assert read_image(save(tmp_path / "a.jpg", orientation), at_least=(16, 24)).shape == (3, 16, 24)
    assert read_image(tmp_path / "a.jpg", at_least=(17, 24)).shape == (3, 32, 48)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_300, 60_000])
def test_too_many_pixels_are_refused_before_decoding(side, tmp_path):
    UPRIGHT.save(tmp_path / "a.png")
    data = (tmp_path / "a.png").read_bytes()
    chunk = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    x.put(tmp_path / "a.png", data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:])
    for read in (read_image, read_header):
        with pytest.raises(ImageError, match="175,000,000 pixels"):
            read(str(tmp_path / "a.png"))


def test_too_many_pixels_are_not_decoded_together(tmp_path, monkeypatch):
    paths = [str(x.put(tmp_path / f"{index}.jpg", x.jpeg(x.VAL[0]))) for index in range(8)]
    monkeypatch.setattr(inspection, "_PIXELS_AT_ONCE", 2 * x.VAL[0].width * x.VAL[0].height + 1)
    decoding, counts = [], []

    def slowly(path):
        decoding.append(path)
        time.sleep(0.02)
        counts.append(len(decoding))
        decoding.remove(path)

    monkeypatch.setattr(inspection, "_thumbnail", slowly)
    inspection.Inspector(decode=True).inspect(paths)
    assert (len(counts), max(counts)) == (8, 2)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}])
def test_a_jpeg_may_lack_its_end_marker_but_no_pixel(options, tmp_path):
    file = tmp_path / "a.jpg"
    x.picture(x.VAL[0]).save(file, **options)
    data, whole = file.read_bytes(), read_image(file)
    for lost in (1, 2):
        file.write_bytes(data[:-lost])
        assert read_image(file).equal(whole)
        assert read_header(str(file))[:2] == whole.shape[1:]
    restarts = [match.start() for match in re.finditer(rb"\xff[\xd0-\xd7]", data)]
    for length in (len(data) - 8, len(data) - 40, len(data) * 3 // 4, *restarts[-9:]):
        file.write_bytes(data[:length])
        with pytest.raises(ImageError, match="truncated"):
            read_header(str(file))


def test_a_git_lfs_pointer_is_named(tmp_path):
    x.put_voc(tmp_path, tmp_path, x.ALL)
    x.put(tmp_path / "a0.jpg", x.LFS_POINTER)
    with pytest.raises(UserError, match=r"a0\.jpg: .*`git lfs pull`"):
        x.load(tmp_path)


def test_heic_is_read_upright_with_the_extra_and_named_without(tmp_path, monkeypatch):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = tmp_path / "a.HEIC"
    pytest.importorskip("pillow_heif").from_pillow(stored(6)).save(file, exif=exif.tobytes(), quality=-1)
    assert white_box(read_pil_image(file)) == BOX
    assert read_header(str(file))[:2] == (64, 96)
    monkeypatch.delitem(Image.OPEN, "HEIF")
    monkeypatch.setattr(Image, "ID", [each for each in Image.ID if each != "HEIF"])
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ImageError, match=r"a\.HEIC: it is HEIC.*frcnn\[heic\].*pip install"):
        read_header(str(file))


def test_a_jpeg_copy_is_preferred_to_the_cameras_file(tmp_path):
    x.put_yolo(tmp_path, tmp_path, x.ALL)
    x.put_names(tmp_path / "classes.txt")
    for name in ("a0.HEIC", "unlabelled.heic"):
        x.put(tmp_path / name, "never opened")
    (tmp_path / "a1.jpg").rename(tmp_path / "a1.MPO")
    assert x.everything(tmp_path) == x.expected(x.ALL)


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0)])
@pytest.mark.parametrize(("name", "mode"), [("a.png", "RGBA"), ("a.png", "LA"), ("a.png", "P"), ("a.tif", "RGBA")])
def test_shapes_on_transparency_show(name, mode, ink, paper, tmp_path):
    layers = Image.new("RGBA", (96, 64), (ink, ink, ink, 0))
    layers.paste((ink, ink, ink, 255), BOX)
    layers.convert(mode).save(tmp_path / name)
    image = read_pil_image(tmp_path / name)
    assert [image.getpixel(BOX[:2]), image.getpixel((0, 0))] == [(ink,) * 3, (paper,) * 3]


def test_black_and_white_shapes_on_transparency_both_show():
    layers = Image.fromarray(np.array([[[0, 255], [255, 255], [0, 0]]], np.uint8))
    assert to_rgb_tensor(layers)[0, 0].tolist() == [0, 255, 128]


@pytest.mark.parametrize(("name", "alpha"), [("unused.png", 0), ("infrared.tif", 90)])
def test_a_fourth_channel_that_is_no_transparency_is_left_out(name, alpha, tmp_path):
    Image.new("RGBA", (8, 8), (10, 20, 30, alpha)).save(tmp_path / name)
    assert read_pil_image(tmp_path / name).getpixel((0, 0)) == (10, 20, 30)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_further_pages_are_named(suffix, tmp_path):
    x.put_yolo(tmp_path, tmp_path, x.ALL)
    (tmp_path / "a0.jpg").unlink()
    UPRIGHT.save(tmp_path / f"a0.{suffix}", save_all=True, append_images=[stored(2), stored(3)])
    assert f"a0.{suffix}: 3 pages" in x.load(tmp_path).describe()


@pytest.mark.parametrize("name", ["pyramid.tif", "camera.mpo"])
def test_previews_are_no_pages(name, tmp_path):
    UPRIGHT.save(tmp_path / name, save_all=True, append_images=[UPRIGHT.reduce(2)])
    assert read_header(str(tmp_path / name)).pages == 1
