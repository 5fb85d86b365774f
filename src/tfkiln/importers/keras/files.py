"""Opens the containers that Keras saves in: HDF5, a `.keras` archive or folder, and JSON beside its weights."""

import json
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from tfkiln.errors import Error
from tfkiln.formats import hdf5
from tfkiln.formats.hdf5 import Hdf5File
from tfkiln.formats.protos import read_bytes
from tfkiln.importers.identifying import is_keras_architecture
from tfkiln.importers.locating import KERAS_CONFIG, KERAS_METADATA, KERAS_WEIGHTS, architectures_in, weights_beside
from tfkiln.tf.lowering import all_lowerings

LARGEST_TEXT_BYTES = 1 << 26
"""For an architecture or a vocabulary."""

_LATEST = "3.999"
"""What is assumed of the JSON of Keras 3, which records no version."""
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError, RuntimeError)


@dataclass(frozen=True)
class Saved:
    """`version` is that of the Keras that wrote it. `asset` gives a file under `assets/`, if it is there."""

    architecture: Any
    version: tuple[int, int]
    weights: Hdf5File
    asset: Callable[[str], bytes | None] = lambda name: None


@contextmanager
def opened(path: Path, weights: Path | None) -> Iterator[Saved]:
    """The content decides what a file is: TensorFlow before 2.13 wrote HDF5 under the name `.keras`."""
    opening = read_bytes(path, len(hdf5.SIGNATURE))
    with ExitStack() as stack:
        try:
            if opening.startswith(b"PK"):
                yield _archive(path, weights, stack)
            elif opening == hdf5.SIGNATURE:
                yield _whole_hdf5(path, weights, stack)
            elif path.suffix.lower() == ".json":
                yield _json_and_weights(path, weights or _sole_weights(path), stack)
            else:
                raise Error(f"{path} is not a Keras file, or is cut short. Copy or download it again.")
        except OSError as error:
            raise Error(f"cannot read {error.filename or path}: {error.strerror or error}.") from error


def _sole_weights(architecture: Path) -> Path:
    found = weights_beside(architecture)
    if not is_keras_architecture(architecture):
        raise Error(f"{architecture} does not describe a Keras model. Give the JSON that model.to_json() returns.")
    if len(found) != 1:
        choice = (
            f"any of {', '.join(path.name for path in found[:10])} may fit" if found else "no .h5 file is beside it"
        )
        raise Error(f"{architecture} holds a model's layers, and {choice}. Name the weights with --weights.")
    return found[0]


def _hdf5(path: Path, stack: ExitStack) -> Hdf5File:
    if read_bytes(path, len(hdf5.SIGNATURE)) != hdf5.SIGNATURE:
        raise Error(f"{path} is not an HDF5 file. Give the .h5 file that Keras's save_weights wrote.")
    return Hdf5File(stack.enter_context(path.open("rb")), path, hdf5.most_unpacked(path.stat().st_size), all_lowerings)


def _whole_hdf5(path: Path, weights: Path | None, stack: ExitStack) -> Saved:
    file = _hdf5(path, stack)
    attributes = file.groups[""]
    if isinstance(text := attributes.get("model_config"), str):
        architecture = _parsed(text.encode(errors="surrogateescape"), path)
        version = _version(attributes.get("keras_version"), path)
        return Saved(architecture, version, _hdf5(weights, stack) if weights else file)
    if not any(name.startswith("layer_names") for name in attributes) and not {"layers", "vars"} & file.groups.keys():
        raise Error(f"{path} is an HDF5 file, but holds no Keras model.")
    beside = architectures_in(path.parent)
    remedy = (
        f"Load the architecture, {beside[0]}, with --weights {path}."
        if beside
        else "Save it whole with model.save('model.keras'), or load the JSON from model.to_json() with --weights."
    )
    raise Error(f"{path} holds a Keras model's weights only, without its layers. {remedy}")


def _json_and_weights(path: Path, weights: Path, stack: ExitStack) -> Saved:
    """This is also how a `.keras` folder is read."""

    def member(name: str) -> bytes | None:
        if not (path.parent / name).is_file():
            return None
        with (path.parent / name).open("rb") as file:
            return _text(file, path.parent / name)

    architecture, file = _parsed(member(path.name) or b"", path), _hdf5(weights, stack)
    metadata = member(KERAS_METADATA) if path.name == KERAS_CONFIG else None
    version = architecture.get("keras_version") or _parsed(metadata or b"{}", path).get("keras_version")
    version = version or (_LATEST if "module" in architecture else file.groups[""].get("keras_version"))
    return Saved(architecture, _version(version, path), file, lambda name: member(f"assets/{name}"))


def _archive(path: Path, weights: Path | None, stack: ExitStack) -> Saved:
    @contextmanager
    def unpacking() -> Iterator[None]:
        try:
            yield
        except _ZIP_DAMAGE as error:
            raise Error(f"{path} is damaged or cut short, and does not unpack. Copy or download it again.") from error

    with unpacking():
        archive = stack.enter_context(zipfile.ZipFile(path))
    members = {info.filename.replace("\\", "/"): info for info in archive.infolist()}
    most_bytes = hdf5.most_unpacked(path.stat().st_size)
    if sum(info.file_size for info in members.values()) > most_bytes:
        raise Error(f"{path} unpacks to far more than weights do. If you trust it, unpack it and load the folder.")
    if "model.weights.npz" in members:
        raise Error(f"{path} keeps its weights as pickles, which can run code. Save it with weights_format='h5'.")
    for name in (KERAS_CONFIG, KERAS_METADATA, KERAS_WEIGHTS):
        if name not in members:
            raise Error(
                f"{path} is a zip archive with no {name}, so it is not a Keras model. Unpack it and look inside."
            )

    def member(name: str) -> bytes | None:
        if name not in members:
            return None
        with unpacking(), archive.open(members[name]) as file:
            return _text(file, path)

    architecture, metadata = (_parsed(member(name) or b"", path) for name in (KERAS_CONFIG, KERAS_METADATA))
    if weights:
        file = _hdf5(weights, stack)
    else:
        copy: Any = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        with unpacking(), archive.open(members[KERAS_WEIGHTS]) as packed:
            shutil.copyfileobj(packed, copy, 1 << 20)
        copy.flush()
        file = Hdf5File(copy, path, most_bytes, all_lowerings)
    return Saved(architecture, _version(metadata.get("keras_version"), path), file, lambda at: member(f"assets/{at}"))


def _text(file: IO[bytes], path: Path) -> bytes:
    return _within_limit(file.read(LARGEST_TEXT_BYTES + 1), path)


def _within_limit(text: bytes, path: Path) -> bytes:
    if len(text) > LARGEST_TEXT_BYTES:
        raise Error(f"{path} holds over {LARGEST_TEXT_BYTES >> 20} MiB of text, the limit. Export it as a SavedModel.")
    return text


def _parsed(text: bytes, path: Path) -> dict[str, Any]:
    try:
        parsed = json.loads(_within_limit(text, path))
        if isinstance(parsed, str):  # It is common to pass the text from `to_json` through `json.dump`.
            parsed = json.loads(parsed)
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is damaged or cut short: its JSON does not parse. Copy or download it again.") from error
    if not isinstance(parsed, dict):
        raise Error(f"{path} does not describe a Keras model.")
    return parsed


def _version(text: Any, path: Path) -> tuple[int, int]:
    match = re.match(r"(\d{1,3})\.(\d{1,3})", str(text), re.ASCII)
    if match is None or int(match[1]) not in (2, 3):
        writer = f"Keras {match[0]}" if match else "a Keras that it does not name"
        raise Error(f"{path} was saved by {writer}, and tfkiln reads Keras 2 and 3. Save it again with one of those.")
    return int(match[1]), int(match[2])
