"""From the path that a user gives to the file that holds the model."""

import re
from pathlib import Path

from tfkiln.errors import Error, did_you_mean
from tfkiln.importers.identifying import format_of, is_keras_architecture

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
KERAS_CONFIG, KERAS_METADATA, KERAS_WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
_MODEL_SUFFIXES = (".pb", ".pbtxt", ".meta", ".mlir", ".tflite", ".stablehlo", ".keras", ".h5", ".hdf5")
_HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
_FOREIGN_SUFFIXES = (".onnx", ".json", ".pt", ".pth", ".bin", ".safetensors", ".gguf")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_CHECKPOINT_PART = re.compile(r"\.(index|data-\d+-of-\d+)$")


def locate(path: Path) -> Path:
    """The model's main file, given it, its folder, a folder of numbered versions, an archive or a checkpoint."""
    try:
        return _find(path)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}.") from error


def companions(file: Path) -> list[Path]:
    """The other files that a model is imported from, given its main one."""
    if file.suffix == ".meta":
        return sorted(path for path in file.parent.iterdir() if path.name.startswith(f"{file.stem}.") and path != file)
    format = format_of(file)
    if format == "keras" and file.suffix.lower() == ".json":
        return [*weights_beside(file), file.with_name(KERAS_METADATA), *sorted(file.parent.glob("assets/**/*.txt"))]
    patterns = ("variables/*", "assets/**/*", "assets.extra/*") if file.name in SAVED_MODEL_FILES else ("variables/*",)
    return (
        [path for pattern in patterns for path in sorted(file.parent.glob(pattern))] if format == "tensorflow" else []
    )


def weights_beside(architecture: Path) -> list[Path]:
    """The files that may hold the weights for a Keras model's JSON: those named after it, or else all in its folder."""
    found = sorted(path for path in architecture.parent.iterdir() if path.suffix.lower() in _HDF5_SUFFIXES)
    stem = KERAS_WEIGHTS.partition(".")[0] if architecture.name == KERAS_CONFIG else architecture.stem
    return [path for path in found if re.fullmatch(rf"{re.escape(stem)}([._-]weights)?", path.stem)] or found


def architectures_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("[!.]*.json") if is_keras_architecture(path))


def _find(path: Path) -> Path:
    if path.is_dir():
        return _in_folder(path)
    if path.is_file() and path.name.lower().endswith(_ARCHIVE_SUFFIXES):
        from tfkiln.importers.archives import unpacked

        return _in_folder(unpacked(path))
    meta_graph = Path(_CHECKPOINT_PART.sub("", str(path)) + ".meta")
    if (_CHECKPOINT_PART.search(path.name) or not path.exists()) and meta_graph.is_file():
        return meta_graph
    if _CHECKPOINT_PART.search(path.name) or Path(f"{path}.index").is_file():
        raise Error(f"{path} is a checkpoint, which holds weights and no graph. Load the SavedModel or the .meta file.")
    if not path.exists():
        siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        raise Error(f"there is no file or folder {path}.{did_you_mean(path.name, siblings)}")
    return path


def _in_folder(folder: Path) -> Path:
    for name in SAVED_MODEL_FILES:
        if (folder / name).is_file():
            return folder / name
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX")))
    folders = [entry for entry in entries if entry.is_dir()]
    saved = [entry for entry in folders if any((entry / name).is_file() for name in SAVED_MODEL_FILES)]
    if versions := [entry for entry in saved if entry.name.isdecimal()]:
        return _in_folder(max(versions, key=lambda entry: int(entry.name)))
    models = saved or _latest_meta_graph(folder) or [e for e in entries if e.suffix.lower() in _MODEL_SUFFIXES]
    if len(architectures := architectures_in(folder)) == 1 and set(models) <= set(weights_beside(architectures[0])):
        models = architectures
    if len(models) > 1:
        raise Error(f"{folder} holds several models. Give the path of one: {', '.join(e.name for e in models[:10])}.")
    if models:
        return _find(models[0])
    if len(folders) == 1 and not folders[0].is_symlink():
        return _in_folder(folders[0])
    for entry in entries:
        if entry.suffix.lower() in _FOREIGN_SUFFIXES:
            format_of(entry)  # It says what the file is.
    raise Error(f"{folder} holds no model: there is no saved_model.pb in it, and no graph or Keras file.")


def _latest_meta_graph(folder: Path) -> list[Path]:
    """The one that a training folder's `checkpoint` file points to, wherever the folder was when that was written."""
    state = folder / "checkpoint"
    text = state.read_text(errors="replace") if state.is_file() else ""
    match = re.search(r'^model_checkpoint_path: "(?:.*[/\\])?(.*)"', text, re.MULTILINE)
    return [path for path in [folder / f"{match[1]}.meta"] if path.is_file()] if match else []
