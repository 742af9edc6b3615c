"""Images, encoded or as arrays, to (channels, height, width)."""

import io
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from fedbound.sim.compute.progress import reached
from fedbound.sim.data import limits
from fedbound.sim.data.source import Where, reading
from fedbound.sim.errors import InputError

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # none starts another program
_GREY, _COLOUR = ("1", "L", "LA"), ("P", "PA", "RGB", "RGBA", "CMYK", "YCbCr")
_CHANNELS = (1, 3, 4)
_IN_A_STEP = 100  # images, between two reports of progress


def channels_first(x: NDArray[Any], notes: list[str]) -> NDArray[Any]:
    """Rows that are not images, such as sequences, keep their shape."""
    if x.ndim == 3 and (x.dtype == np.uint8 or x.shape[1] == x.shape[2]):
        notes.append(f"Took each {x.shape[1]}×{x.shape[2]} row as an image of one channel.")
        return x[:, None]
    if x.ndim == 4 and x.shape[3] in _CHANNELS and x.shape[1] not in (1, 3):
        notes.append("Took the images' last axis as their channels, and moved it first.")
        return np.moveaxis(x, 3, 1)
    return x


def holds_images(cells: pa.ChunkedArray) -> bool:
    """Hugging Face stores an image as {bytes, path}."""
    return pa.types.is_struct(cells.type) and cells.type.get_field_index("bytes") >= 0


def decode_images(
    cells: pa.ChunkedArray, where: Where, channels: int | None, notes: list[str]
) -> NDArray[np.uint8]:
    pixels = np.empty((0, 0, 0, 0), np.uint8)
    modes = set()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our limit is lower
        for row, encoded in enumerate(_encoded(cells)):
            reached(row // _IN_A_STEP * _IN_A_STEP / len(cells))
            place = where(row)
            if not encoded:
                raise InputError(
                    f"{place}: the image's bytes are missing. Save the table with its images "
                    "embedded, not as paths."
                )
            with reading(place, "an image"):
                image = _opened(encoded, place)
                modes.add(image.mode)
                shape = (channels or (1 if image.mode in _GREY else 3), image.height, image.width)
                if row and shape[1:] != pixels.shape[2:]:
                    raise InputError(
                        f"{place}: the image is {image.width}×{image.height} but the first is "
                        f"{pixels.shape[3]}×{pixels.shape[2]}. Resize them all to one size."
                    )
                if shape[0] > pixels.shape[1]:  # the first image, or the first in colour
                    limits.check_shape((len(cells), *shape), place)
                    limits.check_unpacked(len(cells) * math.prod(shape), cells.nbytes, place)
                    earlier, pixels = pixels[:row], np.empty((len(cells), *shape), np.uint8)
                    if row:
                        pixels[:row] = earlier
                decoded = np.asarray(image.convert("L" if shape[0] == 1 else "RGB"))
                pixels[row] = np.atleast_3d(decoded).transpose(2, 0, 1)
    target = "L" if pixels.shape[1] == 1 else "RGB"
    if converted := sorted(modes - {target}):
        notes.append(
            f"Converted images of mode {', '.join(converted)} to "
            f"{'grey' if target == 'L' else 'RGB'}, without transparency."
        )
    return pixels


def in_colour(cells: pa.ChunkedArray, where: Where) -> NDArray[np.bool_]:
    """Return which images are in colour, by their headers. A missing image is not."""
    flags = np.zeros(len(cells), bool)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        for row, encoded in enumerate(_encoded(cells)):
            with reading(place := where(row), "an image"):
                flags[row] = bool(encoded and _opened(encoded, place).mode in _COLOUR)
    return flags


def _encoded(cells: pa.ChunkedArray) -> Iterator[bytes | None]:
    for chunk in cells.chunks:
        for cell in chunk.flatten()[cells.type.get_field_index("bytes")]:
            yield cell.as_py()


def _opened(encoded: bytes, place: str) -> Image.Image:
    """Only the header is read."""
    try:
        image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
    except UnidentifiedImageError:
        raise InputError(
            f"{place}: not an image in one of {', '.join(_FORMATS)}. Replace it, or remove the row."
        ) from None
    except Image.DecompressionBombError:
        raise InputError(
            f"{place}: the image is over the limit of {limits.FEATURES:,} features. Shrink it."
        ) from None
    if image.mode not in _GREY + _COLOUR:
        raise InputError(
            f"{place}: the image has mode {image.mode}, not 8 bits a channel. "
            "Convert it, or give the pixels as numbers in an .npz file."
        )
    return image
