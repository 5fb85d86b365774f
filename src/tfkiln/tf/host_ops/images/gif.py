"""GIF frames as TensorFlow composes them: each is drawn over the one before, on black, and none is ever disposed of."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tfkiln.errors import InvalidError
from tfkiln.ir import Array
from tfkiln.tf.host_ops.images.pillow import check_size, pillow

_EXTENSION, _IMAGE, _GRAPHIC_CONTROL = 0x21, 0x2C, 0xF9
_HAS_PALETTE, _INTERLACED = 0x80, 0x40


@dataclass(frozen=True)
class _Frame:
    left: int
    top: int
    width: int
    height: int
    is_interlaced: bool
    palette: Array
    transparent: int | None
    compressed: bytes
    """The size of its shortest codes, then its blocks."""

    def draw(self, canvas: Array) -> None:
        size, bits = (self.width, self.height), self.compressed[0]
        image = pillow().frombytes("P", size, self.compressed[1:], "gif", bits, self.is_interlaced, -1)
        window = canvas[self.top : self.top + self.height, self.left : self.left + self.width]
        indices = np.asarray(image)[: window.shape[0], : window.shape[1]]
        shown = np.not_equal(indices, -1 if self.transparent is None else self.transparent)
        window[shown] = self.palette[indices[shown]]


def gif_frames(data: bytes, only_first: bool) -> Array:
    """The canvas has the size of the largest frame, whatever the file says."""
    frames = list(_frames(data))
    if not frames:
        raise InvalidError("the GIF has no frames")
    height, width = max(frame.height for frame in frames), max(frame.width for frame in frames)
    frames = frames[:1] if only_first else frames
    check_size(len(frames), width, height)
    canvases = np.zeros((len(frames), height, width, 3), np.uint8)
    for number, frame in enumerate(frames):
        if number:
            canvases[number] = canvases[number - 1]
        frame.draw(canvases[number])
    return canvases


def _frames(data: bytes) -> Iterator[_Frame]:
    shared_palette, at = _palette(data, 13, data[10])
    transparent = None
    while data[at] in (_EXTENSION, _IMAGE):
        if data[at] == _EXTENSION:
            if data[at + 1] == _GRAPHIC_CONTROL and data[at + 3] & 1:
                transparent = data[at + 6]
            at = _after_blocks(data, at + 2)
            continue
        left, top, width, height, flags = struct.unpack_from("<HHHHB", data, at + 1)
        palette, start = _palette(data, at + 10, flags)
        at, palette = _after_blocks(data, start + 1), palette if len(palette) else shared_palette
        yield _Frame(left, top, width, height, bool(flags & _INTERLACED), palette, transparent, data[start:at])
        transparent = None


def _palette(data: bytes, at: int, flags: int) -> tuple[Array, int]:
    size = 3 * (2 << (flags & 7)) if flags & _HAS_PALETTE else 0
    return np.frombuffer(data, np.uint8, size, at).reshape(-1, 3), at + size


def _after_blocks(data: bytes, at: int) -> int:
    while data[at]:
        at += data[at] + 1
    return at + 1
