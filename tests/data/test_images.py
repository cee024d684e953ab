import json

import numpy as np
import pytest
from PIL import Image

from groundling import InputError
from groundling.data.images import sources as image_sources
from groundling.data.images.masks import match_image_names, read_masks
from groundling.data.images.sources import FULL_IMAGE_BOX, ImageSource, allow_large_images, list_image_sources


def create_upright_image():
    """Return an image that is black on the left and gray on the right."""
    image = Image.new("RGB", (80, 40))
    image.paste((128, 128, 128), (40, 0, 80, 40))
    return image


def save_rotated_image(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    create_upright_image().transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


SAVERS = {
    "grey.jpg": lambda path: create_upright_image().convert("L").save(path),
    "cmyk.JPG": lambda path: create_upright_image().convert("CMYK").save(path),
    "palette.gif": lambda path: (
        create_upright_image().convert("P", palette=Image.Palette.ADAPTIVE).save(path)
    ),
    "deep.png": lambda path: Image.fromarray(
        np.asarray(create_upright_image())[..., 0].astype(np.uint16) * 257
    ).save(path),
    "alpha.png": lambda path: create_upright_image().convert("RGBA").save(path),
    "rotated.jpeg": save_rotated_image,
    "rotated.png": save_rotated_image,
    "large.jpg": lambda path: (
        create_upright_image().convert("L").resize((20_000, 10_000), Image.Resampling.NEAREST).save(path)
    ),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_image_mode_loads_upright_in_rgb(tmp_path, name):
    SAVERS[name](tmp_path / name)
    (tmp_path / f"._{name}").write_text("AppleDouble metadata")
    [image] = list_image_sources(tmp_path)
    limit = Image.MAX_IMAGE_PIXELS
    with allow_large_images():
        assert np.allclose(np.asarray(image.load_crop((8, 4)))[:, [1, 6]], [[0], [128]], atol=6)
        assert image.size[0] == 2 * image.size[1]
    assert limit == Image.MAX_IMAGE_PIXELS


def test_unreadable_or_oversized_image_raises_with_its_name(tmp_path, monkeypatch):
    create_upright_image().resize((400, 400)).save(tmp_path / "uncorrupted.jpg")
    (tmp_path / "corrupt.jpg").write_bytes((tmp_path / "uncorrupted.jpg").read_bytes()[:900])
    (tmp_path / "text.png").write_text("hello")
    monkeypatch.setattr(image_sources, "MAX_PIXELS", 400 * 400)
    create_upright_image().resize((401, 400)).save(tmp_path / "oversized.png")
    for image in list_image_sources(tmp_path)[:3]:
        with pytest.raises(InputError, match=image.name):
            image.load_crop((8, 8))


def read_pixel_concepts(source, image):
    [[load_masks]] = read_masks([source], [image], "utf-8")
    return [
        [*label_map.concepts.get(label_id, ())]
        for label_map in load_masks((2, 1), FULL_IMAGE_BOX)
        for label_id in label_map.label_ids[0]
    ]


@pytest.mark.parametrize("size", [(80, 40), (20, 10), (160, 80), "as stored"])
@pytest.mark.parametrize(
    "names", ["wall\nfloor\n", "\ufeff0: wall\r\n\r\n1: floor", '{"0": "wall", "1": "floor"}']
)
def test_label_map_of_any_scale_aligns_with_the_upright_image(tmp_path, size, names):
    save_rotated_image(tmp_path / "A.jpg")
    (masks := tmp_path / "masks").mkdir()
    mask = create_upright_image().convert("L").point(lambda level: level > 0)
    (mask.transpose(Image.Transpose.ROTATE_90) if size == "as stored" else mask.resize(size)).save(
        masks / "a.png"
    )
    (masks / ("labels.json" if "{" in names else "labels.txt")).write_text(names)
    assert read_pixel_concepts(masks, ImageSource("A.jpg", tmp_path / "A.jpg")) == [["wall"], ["floor"]]


def test_mask_with_another_aspect_ratio_raises(tmp_path):
    Image.new("L", (40, 40)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="is 40x40, and the photo is 80x40"):
        read_pixel_concepts(tmp_path, ImageSource("a.jpg", create_upright_image()))


@pytest.mark.parametrize(
    "geometry",
    [
        {"segmentation": [[40, 0, 80, 0, 80, 40, 40, 40]]},
        {"segmentation": {"size": [40, 80], "counts": [1600, 1600]}},
        {"segmentation": [], "bbox": [40, 0, 40, 40]},
    ],
)
def test_coco_polygons_run_lengths_and_boxes_are_rasterized(tmp_path, geometry):
    content = {
        "images": [{"id": 7, "file_name": "images\\a.jpg", "width": 80, "height": 40}],
        "categories": [{"id": 3, "name": "dog", "supercategory": "animal"}],
        "annotations": [{"image_id": 7, "category_id": 3, **geometry}],
    }
    (tmp_path / "coco.json").write_text(json.dumps(content))
    assert read_pixel_concepts(tmp_path / "coco.json", ImageSource("a.jpg", create_upright_image())) == [
        [],
        ["dog", "animal"],
    ]


def test_names_match_images_by_unambiguous_path_suffix():
    def match_names(names, image_names):
        return match_image_names(
            names, [ImageSource(name, create_upright_image()) for name in image_names], "here"
        )

    assert match_names(["x/b/1.png", "x/a/1.png"], ["a/1.jpg", "b/1.jpg", "c/2.jpg"]) == [1, 0, None]
    assert match_names(["a/1.jpg"], ["a/1.jpg", "b/1.jpg"]) == [0, None]
    assert match_names(["a/1.jpg"], ["b/1.jpg", "a/2.jpg"]) == [None, None]
    assert match_names(["1.jpg"], ["images/1.jpg", "masks/1.png"]) == [0, None]
    assert match_names(["v1.2", "v1.3"], ["v1.3.jpg"]) == [1]
    with pytest.raises(InputError, match="does not uniquely identify"):
        match_names(["1.jpg"], ["a/1.jpg", "b/1.jpg"])


@pytest.mark.parametrize(
    ("black", "white", "dtype"), [(0, 1, "f4"), (-1, 1, "f4"), (0, 255, "f4"), (0, 255, "i4")]
)
def test_image_without_a_fixed_range_is_scaled_by_its_values(black, white, dtype):
    levels = np.arange(16, 240).reshape(14, 16)
    image = Image.fromarray((black + (white - black) * levels / 255 + 1e-4).astype(dtype))
    assert np.array_equal(np.asarray(ImageSource("", image).load_crop((16, 14)))[..., 0], levels)
