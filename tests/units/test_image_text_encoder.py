from PIL import Image, ImageDraw, ImageFont

from groundling.data.images.sources import FULL_IMAGE_BOX, ImageSource
from groundling.units.image_text_encoder import (
    DEFAULT_IMAGE_TEXT_MODEL,
    REGION_GRID_SIZE,
    load_image_text_encoder,
)


def test_default_model_localizes_text_and_shape_by_region():
    image = Image.new("RGB", (224, 224), "white")
    model = load_image_text_encoder(DEFAULT_IMAGE_TEXT_MODEL)
    ImageDraw.Draw(image).text((10, 20), "Hello there", "black", ImageFont.load_default(36))
    ImageDraw.Draw(image).ellipse((70, 130, 150, 210), "red")
    [regions] = model.encode_regions([(ImageSource("a", image), FULL_IMAGE_BOX)])
    best = (
        (regions[1:] @ model.encode_phrases(["hello there", "a red circle"]).T)
        .argmax(1)
        .reshape(REGION_GRID_SIZE, REGION_GRID_SIZE)
    )
    assert (best[1, 3], best[5, 3], len(model.revision)) == (0, 1, 40)
