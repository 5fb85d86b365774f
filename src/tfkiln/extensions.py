"""Whether the user has added to the compiler. No cache key covers their code, so whole models are then not cached."""

_extensions: list[object] = []


def note_extension(extension: object) -> None:
    _extensions.append(extension)


def has_extensions() -> bool:
    return bool(_extensions)


def extension_names() -> frozenset[str]:
    return frozenset(getattr(each, "__qualname__", type(each).__name__) for each in _extensions)
