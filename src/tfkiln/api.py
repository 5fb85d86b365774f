"""The public functions and `Model`. Each checks its arguments and hands them to `driver.py`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfkiln import cache
from tfkiln.backends.table import exporter_for
from tfkiln.errors import BlockedError, Error, did_you_mean
from tfkiln.importers.shapes import ShapeSpec
from tfkiln.ir import Module
from tfkiln.locks import forks_held_off
from tfkiln.program import Gradient, Program
from tfkiln.recipes import CodeRecipe, ModelRecipe
from tfkiln.rewrite.passes import Instruments, collector_paused
from tfkiln.runtime.compiled import Compiled
from tfkiln.settings import Calibration, Settings, listed_samples
from tfkiln.source import Selection, Source

if TYPE_CHECKING:
    from tfkiln.runtime.library import Library


class Model:
    """A model's signatures, with its variables not yet frozen. Compiling or converting it leaves it as it is."""

    def __init__(self, program: Program) -> None:
        self._program = program

    @property
    def signatures(self) -> list[str]:
        return [*self._module.signatures, *self._module.refused]

    @forks_held_off(gives_way=True)
    def compile(
        self,
        backend: str = "auto",
        *,
        threads: int | None = None,
        replicas: int = 1,
        allow_read: Sequence[str | Path] = (),
        quantize: str | None = None,
        calibration: Calibration = (),
        memory_budget: int | None = None,
        bounds: Mapping[str, int] | None = None,
    ) -> Compiled:
        """`threads` is for `native` and `replicas` for `xla`. Datasets may read files in the `allow_read` folders."""
        settings = Settings(quantize=quantize, calibration=listed_samples(calibration), memory_budget=memory_budget)
        options = {"threads": threads, "replicas": replicas, "bounds": bounds or {}}
        return CodeRecipe(self._recipe(), backend, options, settings, allow_read).compiled(self._program)

    @forks_held_off(gives_way=True)
    def convert(
        self,
        path: str | Path,
        to: str | None = None,
        *,
        quantize: str | None = None,
        calibration: Calibration = (),
        integer_only: bool = False,
        io_type: str = "float32",
        memory_budget: int | None = None,
        bounds: Mapping[str, int] | None = None,
        **options: Any,
    ) -> None:
        """Write the model for a target, which the suffix gives if `to` does not. `options` are that target's own."""
        from tfkiln import driver, hints

        settings = Settings(
            quantize=quantize,
            calibration=listed_samples(calibration),
            integer_only=integer_only,
            io_type=io_type,
            memory_budget=memory_budget,
        )
        exporter = exporter_for(Path(path), to, {**options, "bounds": bounds or {}})
        with collector_paused():
            try:
                driver.convert(self._program, exporter, settings, Path(path))
            except BlockedError as error:
                raise hints.with_hints(error, self._program, exporter, settings) from None

    def gradient(
        self,
        of: str | Sequence[str] | None = None,
        *,
        wrt: str | Sequence[str],
        signature: str | None = None,
        output_gradients: bool = False,
    ) -> "Model":
        """A model that gives the outputs `of`, then `grad_NAME` for each input or variable in `wrt`."""
        from tfkiln import driver

        key = _signature_key(self._module, signature)
        entry, names = self._module.signatures[key], _listed(wrt)
        if of is None and len(entry.outputs) != 1:
            raise Error(f"this model has several outputs. Give of= as some of {list(entry.outputs)}.")
        choices = [*entry.inputs, *self._module.variables]
        if unknown := [name for name in names if name not in choices]:
            hint = did_you_mean(unknown[0], choices)
            raise Error(f"there is no input or variable {unknown[0]!r}.{hint} Choose from {choices}.")
        outputs = _listed(entry.outputs if of is None else of)
        source = self._program.source
        gradients = [*self._program.gradients, Gradient(key, outputs, names, output_gradients)]
        with collector_paused():
            return Model(Program(source, gradients, driver.differentiate(source, gradients)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _remade, (self._recipe(),)

    def _recipe(self) -> ModelRecipe:
        return ModelRecipe(self._program.source, self._program.gradients)

    @property
    def _module(self) -> Module:
        return self._program.module()

    @property
    def _instruments(self) -> Instruments:
        return self._program.instruments

    def _core(self) -> Module:
        from tfkiln import pipeline

        return pipeline.to_optimised_core(self._module, self._instruments)


def _remade(recipe: ModelRecipe) -> Model:
    return Model(recipe.program())


def _signature_key(module: Module, chosen: str | None) -> str:
    key = chosen or (next(iter(module.signatures)) if len(module.signatures) == 1 else "serving_default")
    if key in module.refused:
        raise module.refused[key]
    if key not in module.signatures:
        raise Error(f"there is no signature {key!r}. Give signature= as one of {list(module.signatures)}.")
    return key


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


@forks_held_off(gives_way=True)
def load(
    path: str | Path,
    *,
    signature: str | None = None,
    tags: Sequence[str] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, ShapeSpec] | None = None,
    weights: str | Path | None = None,
) -> Model:
    """Read a SavedModel, a Keras file, a GraphDef, MLIR text or a `.tflite` file. `weights` is for a Keras model."""
    weights_file = Path(weights).absolute() if weights else None
    selection = Selection(signature, tags, inputs, outputs, dict(shapes or {}), weights_file)
    program = Program(Source.open(Path(path), selection))
    if not cache.knows(program):  # A cached model is known to be valid, and may never need importing.
        program.module()
    return Model(program)


@forks_held_off(gives_way=True)
def load_library(folder: str | Path) -> "Library":
    """Call a library that `convert(to="c")` wrote and `make` built, as a compiled model is called."""
    from tfkiln.runtime.library import Library

    return Library(Path(folder))


def opt(text: str, flags: Sequence[str]) -> str:
    """Run passes, named as `tf-opt` names them, on MLIR text."""
    from tfkiln import opt_tool

    return opt_tool.run(text, list(flags))
