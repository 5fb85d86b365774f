"""Reads MLIR text: a file that tfkiln wrote, or a module in TensorFlow's dialects."""

import hashlib
import importlib
import pkgutil
from collections.abc import Iterable
from pathlib import Path

from tfkiln import core
from tfkiln.cache_folders import CacheFolder
from tfkiln.errors import Error, InvalidError, UnsupportedError, did_you_mean
from tfkiln.importers.mlir.executor import functionalise_graphs
from tfkiln.importers.mlir.signatures import find_signatures
from tfkiln.ir import BareType, Function, Module, Op, Role, Stage, TensorType, Value
from tfkiln.ir.dependencies import functions_named
from tfkiln.ir.dtypes import BOOL
from tfkiln.ir.specs import OPAQUE
from tfkiln.ir.text import parse_module
from tfkiln.ir.text.literals import GLOBALS, NESTED, BoundFunction, Verbatim
from tfkiln.tf.assets import relocate_assets
from tfkiln.tf.lowering import all_lowerings
from tfkiln.tf.mlir_text import VERSION, VERSION_KEY, decode_attributes
from tfkiln.tf.passes.flatten_wrappers import flatten_wrappers
from tfkiln.tf.passes.from_cfg import cfg_to_regions
from tfkiln.tf.stand_ins import replace_stand_in
from tfkiln.tf.validation import check_structure, signature_fault

_ONLY_RETYPE = ("tensor.cast", "builtin.unrealized_conversion_cast", "tensor.extract")
_ARITHMETIC = {
    "addf": "AddV2",
    "subf": "Sub",
    "mulf": "Mul",
    "divf": "RealDiv",
    "negf": "Neg",
    "addi": "AddV2",
    "subi": "Sub",
    "muli": "Mul",
    "constant": "Const",
    **dict.fromkeys(("extf", "truncf", "extsi", "sitofp", "fptosi", "index_cast"), "Cast"),
}
_SIGNED_COMPARISONS = ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual")


def import_mlir(path: Path, signature: str | None = None) -> Module:
    module = parse_module(read_text(path), str(path))
    version = module.attrs.pop(VERSION_KEY, VERSION)
    if version != VERSION:
        raise Error(f"{path} is in version {version} of the format, and this tfkiln reads {VERSION}. Upgrade tfkiln.")
    if NESTED in module.attrs and not module.functions:
        raise Error(f"{path} holds several modules. Keep one in the file.")
    decode_attributes(module)
    return module if is_tfl_stage(module) else as_model(module, path, signature)


def is_tfl_stage(module: Module) -> bool:
    """Whether this is the `tfl` stage as tfkiln writes it. TensorFlow's own `tfl` text declares no signatures."""
    vocabularies = {op.name.partition(".")[0] for op in module.walk()}
    return bool(module.signatures) and vocabularies == {"tfl", "func"}


def as_model(module: Module, path: Path, signature: str | None = None) -> Module:
    """Turn a module that was read from `path`, and decoded, into what the other importers give."""
    _unpack_assets(module)
    if not module.signatures:
        find_signatures(module, path.parent)
    module.attrs.pop(GLOBALS, None)
    _select(module, path, signature)
    if any(op.name.startswith("core.") for op in module.walk()):  # The text does not name its stage.
        module.stage = Stage.CORE
    _define_core_ops(module)
    check_structure(module)
    for function in list(module.functions.values()):
        _make_runnable(module, function)
    for function in module.functions.values():
        if claim := function.attrs.get("tf._implements"):
            kind, attrs = (claim.name, claim.attrs) if isinstance(claim, BoundFunction) else (str(claim), {})
            replace_stand_in(function, kind, attrs, module.functions.get)
    return module


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not MLIR as UTF-8 text. If it is bytecode, have mlir-opt print it.") from error


def _unpack_assets(module: Module) -> None:
    """Kernels read assets by path, so the files that the text holds are put in the cache."""
    moves = {}
    for op in module.attrs.get(GLOBALS, ()):
        if op.name == "tfkiln.file":
            path = Path(op.attrs["path"])
            moves[path] = _cached_asset(path.name, op.attrs["content"])
    if missing := [path for path in module.assets if path not in moves]:
        raise Error(f"the asset {missing[0]} is not in the file. Write the file again with --to mlir.")
    relocate_assets(module, moves)


def _cached_asset(name: str, content: bytes) -> Path:
    def write(folder: Path) -> None:
        folder.mkdir()
        (folder / name).write_bytes(content)

    key = hashlib.sha256(ascii(name).encode() + content).hexdigest()[:32]
    cache = CacheFolder("assets-2", capacity=1 << 30)
    return cache.fetch(key, write, lambda folder: (folder / name).read_bytes() == content) / name


def _select(module: Module, path: Path, key: str | None) -> None:
    """Keep the chosen signature, or all, and the functions that they reach."""
    offered = [*module.signatures, *module.refused]
    if not offered:
        raise Error(f"{path} has no public function to run. Remove `private` from one.")
    if key is not None:
        if key not in offered:
            raise Error(
                f"the model has no signature {key!r}.{did_you_mean(key, offered)} It has: {', '.join(offered)}."
            )
        module.signatures = {name: signature for name, signature in module.signatures.items() if name == key}
        module.refused = {name: error for name, error in module.refused.items() if name == key}
    reached = list(dict.fromkeys(signature.function for signature in module.entry_points()))
    for name in reached:
        if name not in module.functions or not module.functions[name].region.blocks:
            raise Error(f"{path} uses the function @{name} and does not define it. Add its body.")
        callees = (callee for op in module.functions[name].walk() for callee in functions_named(op) if callee)
        reached += [callee for callee in dict.fromkeys(callees) if callee not in reached]
    module.functions = {name: function for name, function in module.functions.items() if name in reached}


def _define_core_ops(module: Module) -> None:
    """Import the Python modules that define composites, if the text uses one that is not defined yet."""
    if any(op.name.startswith("core.") and op.spec is OPAQUE for op in module.walk()):
        all_lowerings()
        for found in pkgutil.iter_modules(core.__path__, f"{core.__name__}."):
            importlib.import_module(found.name)
    for op in module.walk():
        if op.name.startswith("core.") and op.spec is OPAQUE:
            raise Error(f"{op.location}: there is no op {op.name}. If a later tfkiln wrote the file, upgrade.")


def _make_runnable(module: Module, function: Function) -> None:
    """Reduce a function to one block, which holds only the ops that the other importers make."""
    for op in function.walk():
        _respell(op)
        if op.parent and (fault := signature_fault(op)):
            raise InvalidError(f"{op.location}: {op.name} {fault}.")
    _as_tensors(argument for block in function.region.blocks for argument in block.arguments)
    functionalise_graphs(module, function)
    flatten_wrappers(module, function)
    if len(function.region.blocks) > 1:
        cfg_to_regions(function)


def _as_tensors(values: Iterable[Value]) -> None:
    for value in values:
        if isinstance(value.type, BareType) and value.type.dtype.is_numeric:
            value.type = TensorType(value.type.dtype, ())


def _respell(op: Op) -> None:
    if op.role is Role.CONSTANT and isinstance(op.attrs.get("value"), Verbatim):
        raise UnsupportedError(
            f"{op.location}: this constant's data is left out of the file, or is in a form that cannot be read.",
            "Print the module again without eliding constants.",
        )
    if op.name.startswith("tfl.") and op.kind not in ("control_node", "yield"):
        raise UnsupportedError(
            f"{op.location}: {op.name} runs only in the text that tfkiln's --stage tfl writes.",
            "Load the model's .tflite file, or its tf stage.",
        )
    keeps_dtype = len(op.operands) == len(op.results) == 1 and op.operands[0].type.dtype == op.result.type.dtype
    if keeps_dtype and op.name in (*_ONLY_RETYPE, "tf.Cast"):
        op.replace(op.operands)
    elif op.name in ("arith.extsi", "arith.sitofp", "arith.index_cast") and op.operands[0].type.dtype == BOOL:
        pass  # To signed arithmetic a true bit is -1, which no TensorFlow op agrees with.
    elif op.name.startswith("arith.") and op.kind in _ARITHMETIC:
        op.name = f"tf.{_ARITHMETIC[op.kind]}"
    elif op.name == "arith.cmpi" and op.attrs["predicate"] < len(_SIGNED_COMPARISONS):
        op.name = f"tf.{_SIGNED_COMPARISONS[op.attrs.pop('predicate')]}"
    elif op.name == "tf.WhileRegion":
        op.blocks[0].terminator.set_operands(op.blocks[0].yielded[:1])
    _as_tensors(op.results)
