"""Writes a module, at any stage, as one MLIR file that holds its weights and assets too."""

from pathlib import Path

from tfkiln.errors import Error
from tfkiln.files import same_format, staged
from tfkiln.ir import Block, Module, Op
from tfkiln.ir.cloning import clone_module
from tfkiln.ir.text import write_module
from tfkiln.ir.text.literals import GLOBALS
from tfkiln.tf.assets import relocate_assets, short_names
from tfkiln.tf.mlir_text import VERSION, VERSION_KEY, encode_attributes, tensorflow_style


def write_mlir(module: Module, path: Path, stage: str = "core", strip_debug_info: bool = False) -> None:
    """`module` is in the tf stage if `stage` says so, else in core."""
    if stage == "tfl":
        from tfkiln.backends.tflite.text import tfl_stage

        module = tfl_stage(module)
    else:
        module = clone_module(module)
    module.attrs[VERSION_KEY] = VERSION
    encode_attributes(module)
    embed_assets(module)
    with (
        staged(path, same_format([".mlir"], VERSION_KEY.encode())) as draft,
        draft.open("w", encoding="ascii", newline="\n") as file,
    ):
        write_module(module, file.write, tensorflow_style(locations=not strip_debug_info))


def embed_assets(module: Module) -> None:
    moves = {path: Path("assets", name) for path, name in short_names(module).items()}
    files = module.attrs[GLOBALS] = Block()
    for source, target in moves.items():
        try:
            files.insert(Op("tfkiln.file", attrs={"path": target.as_posix(), "content": source.read_bytes()}))
        except OSError as error:
            raise Error(f"cannot read the asset {source}: {error.strerror}. Copy the model again.") from error
    relocate_assets(module, moves)
