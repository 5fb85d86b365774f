"""Pillow, which is an optional dependency."""

import io
import math
from typing import Any

from tfkiln.errors import InvalidError, import_extra


def pillow() -> Any:
    return import_extra("PIL.Image", "image")


def opened(data: bytes, format: str) -> Any:
    """Not yet decoded."""
    try:
        return pillow().open(io.BytesIO(data), formats=[format])
    except (OSError, pillow().DecompressionBombError):
        raise InvalidError(f"the string is not a {format} image of sane size") from None


def check_size(*sizes: int) -> None:
    """The limit that Pillow has for a whole file. A few bytes can claim any size."""
    count, limit = math.prod(sizes), pillow().MAX_IMAGE_PIXELS
    if count <= 0 or (limit and count > 2 * limit):
        raise InvalidError(f"an image of {' by '.join(map(str, sizes))} pixels is not of sane size")
