import io
import random
import struct

import msgspec
import numpy as np
import pytest
from PIL import Image, ImageOps
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from engine_core.config.model import ModelConfig
from orchestrator.api.multimodal.tiling import cut_into_tiles
from tests.support.images import EDGE, encoded, noise

RAW = {"do_rescale": False, "do_normalize": False, "return_row_col_info": True}


@pytest.fixture(scope="module")
def config(folder):
    return ModelConfig.load(folder).vision


@pytest.fixture
def overview(config):
    def overview(image, format="PNG", **options):
        tiled = cut_into_tiles(encoded(image, format, **options), config, False, "field")
        return np.frombuffer(tiled.pixels, np.uint8).reshape(3, EDGE, EDGE).transpose(1, 2, 0)

    return overview


@pytest.mark.parametrize("longest_edge", [EDGE - 7, 3 * EDGE, 3 * EDGE + 11])
def test_tiles_are_those_of_transformers(config, longest_edge):
    sizes = {"size": {"longest_edge": longest_edge}, "max_image_size": {"longest_edge": EDGE}}
    steps = msgspec.convert(sizes, type(config.preprocessing))
    config = msgspec.structs.replace(config, preprocessing=steps)
    reference, rng = Idefics3ImageProcessorPil(**sizes), random.Random(longest_edge)
    shapes = [(1, 1), (1, 900), (900, 1), (120, 40), (40, 120), (120, 80), (64, 64)]
    for width, height in shapes + [(rng.randint(1, 300), rng.randint(1, 300)) for _ in range(40)]:
        image, close_ups = noise(width, height), rng.random() < 0.8
        expected = reference([image], do_image_splitting=close_ups, **RAW)
        tiled = cut_into_tiles(encoded(image), config, close_ups, "field")
        assert ([[tiled.rows]], [[tiled.columns]]) == (expected["rows"], expected["cols"])
        assert tiled.pixels == expected["pixel_values"].astype(np.uint8).tobytes(), (width, height)


@pytest.mark.parametrize("orientation", range(10))
def test_a_photo_is_turned_as_its_exif_says(overview, orientation):
    stored, exif = noise(30, 50), Image.Exif()
    exif[0x0112] = orientation
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(stored, exif=exif))))
    assert (overview(stored, exif=exif) == overview(upright)).all()


def test_bad_exif_does_not_spoil_an_image(overview):
    upright = noise(30, 50)
    assert (overview(upright, exif=b"Exif\0\0nonsense") == overview(upright)).all()
    # A good orientation, then a resolution that is text where a number belongs.
    tags = struct.pack("<HHIIHHI4s", 0x0112, 3, 1, 6, 0x011A, 2, 4, b"abc")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert (overview(upright.rotate(90, expand=True), exif=exif) == overview(upright)).all()


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (Image.new("RGBA", (9, 9), (0, 0, 0, 0)), {}, (255, 255, 255)),
        (Image.new("RGBA", (9, 9), (0, 0, 255, 51)), {}, (204, 204, 255)),
        (Image.new("LA", (9, 9), (0, 0)), {}, (255, 255, 255)),
        (Image.new("P", (9, 9), 0), {"format": "GIF", "transparency": 0}, (255, 255, 255)),
        (Image.new("I;16", (9, 9), 0x4000), {}, (64, 64, 64)),
        (Image.new("CMYK", (9, 9), (255, 0, 0, 0)), {"format": "JPEG"}, (0, 255, 255)),
        (Image.new("RGB", (9, 9), (1, 2, 3)), {"format": "WEBP", "lossless": True}, (1, 2, 3)),
    ],
)
def test_any_mode_looks_as_it_would_on_white(overview, image, options, colour):
    assert (overview(image, **options) == colour).all()
