"""Decodes an image and cuts it into tiles, to the same pixels as Idefics3's own processor."""

import io
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from engine_core.config.inputs import VisionConfig
from orchestrator.api.errors import check_size, invalid
from wire_protocol.config import limits
from wire_protocol.errors import RequestError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
# Each EXIF orientation maps to the transposition that undoes it.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Tiled(NamedTuple):
    rows: int  # of close-ups; 0 if there is only the overview
    columns: int
    pixels: bytes  # [tiles, channels, edge, edge]: the close-ups row by row, then the overview

    @property
    def tiles(self) -> int:
        return self.rows * self.columns + 1


def cut_into_tiles(content: bytes, config: VisionConfig, close_ups: bool, field: str) -> Tiled:
    steps, edge = config.preprocessing, config.tile_edge
    image = _open(content, field)
    image = image.resize(_stretched(image.size, steps.size.longest_edge), steps.resample)
    rows = columns = 0
    if close_ups and steps.do_image_splitting:
        across, down = _grid(image.size, edge)
        image = image.resize((across * edge, down * edge), steps.resample)
        if across * down > 1:
            rows, columns = down, across
    corners = [(column * edge, row * edge) for row in range(rows) for column in range(columns)]
    tiles = [image.crop((x, y, x + edge, y + edge)) for x, y in corners]
    tiles.append(image.resize((edge, edge), steps.resample))
    return Tiled(rows, columns, b"".join(np.asarray(t).transpose(2, 0, 1).tobytes() for t in tiles))


def _open(content: bytes, field: str) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)  # reads only the header
        pixels = image.width * image.height
        check_size(field, pixels, limits.MAX_IMAGE_PIXELS, "pixels in one image")
        check_size(field, max(image.size), limits.MAX_IMAGE_EDGE, "pixels along one side")
        image.load()
        return _as_rgb(_upright(image))
    except RequestError:
        raise
    except Image.DecompressionBombError:
        problem = f"has an image of more than {limits.MAX_IMAGE_PIXELS} pixels"
    except UnidentifiedImageError:
        problem = f"has an image that is none of {', '.join(FORMATS)}"
    except Exception:  # Pillow's decoders raise errors of many kinds
        problem = "has an image that is damaged or cut short"
    raise invalid(field, problem)


def _upright(image: Image.Image) -> Image.Image:
    """Applies the EXIF orientation. Pillow's `exif_transpose` fails on any odd tag."""
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # The pixels are good, even if the metadata is damaged.
        return image
    if turn is None:
        return image
    turned = image.transpose(turn)
    image.close()  # A large one takes hundreds of megabytes.
    return turned


def _as_rgb(image: Image.Image) -> Image.Image:
    """Returns the image as it would look on a white page."""
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    page, image = Image.new("RGB", image.size, "white"), image.convert("RGBA")
    page.paste(image, mask=image)
    return page


def _stretched(size: tuple[int, int], longest: int) -> tuple[int, int]:
    """Returns the size with this longer side, and the shorter rounded up to an even number."""
    shorter = _shorter_side(size, longest)
    return _oriented(size, longest, max(shorter + shorter % 2, 1))


def _grid(size: tuple[int, int], edge: int) -> tuple[int, int]:
    """Counts the tiles across and down, once the image's longer side fills whole tiles."""
    along = -(-max(size) // edge)
    return _oriented(size, along, -(-_shorter_side(size, along * edge) // edge))


def _shorter_side(size: tuple[int, int], longer: int) -> int:
    # These are the processor's own floating-point steps, as one pixel can change the grid.
    aspect = size[0] / size[1]
    return int(longer / aspect if aspect >= 1 else longer * aspect)


def _oriented(size: tuple[int, int], longer: int, shorter: int) -> tuple[int, int]:
    return (longer, shorter) if size[0] >= size[1] else (shorter, longer)
