"""The public functions and `Model`."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfkiln.errors import Error, check_choice
from tfkiln.files import MODEL_CACHE, is_cached
from tfkiln.importers.locating import locate
from tfkiln.ir import Module
from tfkiln.rewrite.passes import Instruments, collector_paused
from tfkiln.shapes import ShapeSpec
from tfkiln.shrinking import Feed, Shrinking
from tfkiln.source import Source

if TYPE_CHECKING:
    from tfkiln.runtime.building import FreshBuilds
    from tfkiln.runtime.compiled import Compiled

BACKENDS = ("auto", "native", "xla", "reference")


class Model:
    """A model's signatures, with its variables not yet frozen. Compiling or converting it leaves it as it is."""

    def __init__(self, read: Callable[[], Module], fingerprint: str | None = None) -> None:
        self._read, self._fingerprint, self._instruments = read, fingerprint, Instruments()

    @property
    def signatures(self) -> list[str]:
        return [*self._module.signatures, *self._module.refused]

    def compile(
        self,
        backend: str = "auto",
        *,
        threads: int | None = None,
        replicas: int = 1,
        allow_read: Sequence[str | Path] = (),
        quantize: str | None = None,
        calibration: Iterable[Feed] = (),
        memory_budget: int | None = None,
        bounds: Mapping[str, int] | None = None,
    ) -> "Compiled":
        """`threads` is for `native` and `replicas` for `xla`. Datasets may read files in the `allow_read` folders."""
        from tfkiln.runtime.compiled import Compiled

        check_choice("back end", backend, BACKENDS)
        shrinking = Shrinking(quantize, list(calibration), memory_budget, bounds or {})
        is_plain = replicas == 1 and not shrinking.calibration and memory_budget is None and _is_plain_native(backend)
        fingerprint = f"{self._fingerprint}{quantize or ''}" if self._fingerprint and is_plain else None

        def afresh() -> "FreshBuilds":
            from tfkiln.runtime.building import FreshBuilds
            from tfkiln.runtime.executables import Options

            module = self._module
            if shrinking.is_wanted:
                module = shrinking.applied(module, self._core, backend if replicas == 1 else "xla", threads)
            options, optimise = Options(threads, replicas), not shrinking.is_wanted
            return FreshBuilds(
                module, backend, options, self._instruments, fingerprint, optimise, allow_read=allow_read
            )

        if fingerprint:
            from tfkiln.runtime import snapshots

            if outline := snapshots.recall_outline(fingerprint):
                return Compiled(outline, snapshots.RecalledBuilds(fingerprint, outline, threads, afresh))
        builds = afresh()
        return Compiled(builds.prepared, builds)

    def convert(
        self,
        path: str | Path,
        to: str | None = None,
        *,
        quantize: str | None = None,
        calibration: Iterable[Feed] = (),
        integer_only: bool = False,
        io_type: str = "float32",
        memory_budget: int | None = None,
        **options: Any,
    ) -> None:
        """Write the model for a target, which the suffix gives if `to` does not."""
        from tfkiln.exporting import export

        bounds = options.get("bounds") or {}
        shrinking = Shrinking(quantize, list(calibration), memory_budget, bounds, integer_only, io_type)
        with collector_paused():
            export(self._module, Path(path), to, shrinking, options, self._instruments)

    def gradient(
        self,
        of: str | Sequence[str] | None = None,
        *,
        wrt: Sequence[str],
        signature: str | None = None,
        output_gradients: bool = False,
    ) -> "Model":
        """A model that gives the outputs `of`, then `grad_NAME` for each input or variable in `wrt`."""
        from tfkiln.differentiation import gradient_module

        with collector_paused():
            module = gradient_module(self._module, of, wrt, signature, output_gradients)
        return Model(lambda: module)

    def _core(self, form: Module | None = None) -> Module:
        from tfkiln import pipeline

        return pipeline.to_core(form or self._module, self._instruments)

    @functools.cached_property
    def _module(self) -> Module:
        with collector_paused():
            return self._read()


def load(
    path: str | Path,
    *,
    signature: str | None = None,
    tags: Sequence[str] | None = None,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    shapes: Mapping[str, ShapeSpec] | None = None,
) -> Model:
    """Read a SavedModel, a GraphDef, MLIR text or a `.tflite` file."""
    source = Source(locate(Path(path)).absolute(), signature, tags, inputs, outputs, dict(shapes or {}))
    fingerprint = source.fingerprint()

    def read_later() -> Module:
        if not source.file.exists() or source.fingerprint() != fingerprint:
            raise Error(f"{path} has changed since it was loaded. Load it again.")
        return source.read()

    if is_cached(MODEL_CACHE, fingerprint):  # It was read without fault before, and may not need reading again.
        return Model(read_later, fingerprint)
    with collector_paused():
        module = source.read()
    return Model(lambda: module, fingerprint)


def load_library(folder: str | Path) -> Any:
    """Call a library that `convert(to="c")` wrote and `make` built, as a compiled model is called."""
    from tfkiln.runtime.library import Library

    return Library(Path(folder))


def opt(text: str, flags: Sequence[str]) -> str:
    """Run passes, named as `tf-opt` names them, on MLIR text."""
    from tfkiln import tf_opt

    return tf_opt.run(text, list(flags))


def _is_plain_native(backend: str) -> bool:
    """Whether the code will be native, and made by nothing but what a fingerprint covers."""
    from tfkiln.backends.native.toolchain import find_compiler

    lowering = sys.modules.get("tfkiln.tf.lowering")
    return backend in ("auto", "native") and bool(find_compiler()) and not (lowering and lowering.has_user_lowerings())
