"""How much flash and RAM a freestanding library takes."""

import struct
from pathlib import Path

_ALLOCATED, _WRITABLE, _NO_BITS = 0x2, 0x1, 8


def flash_and_ram(elf_object: Path) -> tuple[int, int]:
    """Of the sections that a program would load from a little-endian ELF file. Initialised variables take both."""
    data = elf_object.read_bytes()
    word = "Q" if data[4] == 2 else "I"
    table, entry_bytes, count = struct.unpack_from(f"<{struct.calcsize(2 * word) + 24}x{word}10xHH", data)
    flash = ram = 0
    for index in range(count):
        _, kind, flags, _, _, size = struct.unpack_from(f"<II4{word}", data, table + index * entry_bytes)
        if flags & _ALLOCATED:
            flash += size if kind != _NO_BITS else 0
            ram += size if flags & _WRITABLE else 0
    return flash, ram
