"""One signature of a compiled model: checks a feed, picks the code that fits it, and commits state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tfkiln.backends.target import Call, Image
from tfkiln.errors import Error
from tfkiln.ir import OPEN, Array, Signature, TensorType
from tfkiln.locks import forks_held_off
from tfkiln.runtime.feeds import check_shapes, gather_as_held, whole_feed
from tfkiln.runtime.variables import Variables

_MOST_LAYOUTS_REMEMBERED = 256
_MOST_EXACT_BUILDS = 16


@dataclass(frozen=True)
class Build:
    """Code for one function. `types` are what it takes, which may say that sizes are equal where the model did not."""

    call: Call
    types: list[TensorType]
    host_ops: frozenset[str] = frozenset()
    image: Image | None = None

    def fits(self, arguments: Sequence[Array]) -> bool:
        try:
            check_shapes({str(index): type for index, type in enumerate(self.types)}, arguments)
        except Error:
            return False
        return True


class CompiledSignature:
    """Compiles on first use. An input of unknown rank has it compile once for each rank that is fed."""

    def __init__(
        self,
        signature: Signature,
        types: Sequence[TensorType],
        variables: Variables,
        build: Callable[[Sequence[TensorType]], Build],
    ) -> None:
        self.inputs = dict(zip(signature.inputs, types, strict=False))
        self.outputs = signature.outputs
        self._signature, self._types, self._variables, self._build = signature, tuple(types), variables, build
        self._is_stateless = not signature.reads and not signature.writes
        self._builds: dict[tuple[TensorType, ...], Build] = {}
        self._exact_builds: dict[tuple[TensorType, ...], Build] = {}
        self._ready: dict[tuple[Any, ...], Call] = {}
        self._last: tuple[tuple[Any, ...], Call | None] = (), None

    def __call__(self, feed: Any = None, /, **named: Any) -> dict[str, Array]:
        return self.call(named if feed is None else whole_feed(feed, named, self.inputs))

    def call(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """Arrays laid out like those of an earlier call need no second look. Every line here counts towards latency."""
        arrays, layout = [], [len(feed)]
        try:
            for name in self.inputs:
                array = feed[name]
                arrays.append(array)
                layout += array.dtype, array.shape, array.strides
            call = self._ready.get(tuple(layout))
        except (KeyError, AttributeError):
            call = None  # An error raised in here would be shown as caused by this one.
        if call is None:
            return self._call_carefully(feed, tuple(layout))
        return dict(zip(self.outputs, call(*arrays)))  # noqa: B905

    @property
    def host_ops(self) -> set[str]:
        self.prepare()
        return {kind for build in self._builds.values() for kind in build.host_ops}

    def prepare(self) -> None:
        if all(type.dims is not None for type in self._types):
            self._cached(self._builds, self._types)

    def _call_carefully(self, feed: Mapping[str, Any], layout: tuple[Any, ...]) -> dict[str, Array]:
        arrays = gather_as_held(feed, self.inputs, self._signature.defaults)
        call = self._code_for(arrays) if self._is_stateless else self._with_state()
        if all(array is feed.get(name) for name, array in zip(self.inputs, arrays, strict=True)):
            if len(self._ready) >= _MOST_LAYOUTS_REMEMBERED:
                self._ready.clear()
            self._ready[layout] = call
        return dict(zip(self.outputs, call(*arrays), strict=True))

    def _with_state(self) -> Call:
        """For inputs of one layout. State is committed only after a call has succeeded."""
        variables, count, reads = self._variables, len(self.outputs), self._signature.reads
        writes = reads if self._signature.writes == reads else self._signature.writes
        keeps_shapes = all(type.is_static for type in self._types[len(self.inputs) :])
        code: Call | None = None

        def call(*inputs: Array) -> Sequence[Array]:
            nonlocal code
            with variables.lock:
                state = variables.read_all(reads)
                if code is None or not keeps_shapes:
                    code = self._code_for([*inputs, *state])
                results = code(*inputs, *state)
                variables.write_all(writes, results[count:])
            return results[:count]

        return call

    def _code_for(self, arguments: Sequence[Array]) -> Call:
        shapes = tuple([argument.shape for argument in arguments])
        last_shapes, call = self._last
        if shapes != last_shapes or call is None:
            call = self._choose_code(shapes, arguments)
            self._last = shapes, call
        return call

    def _choose_code(self, shapes: Sequence[tuple[int, ...]], arguments: Sequence[Array]) -> Call:
        types = tuple(
            TensorType(type.dtype, (OPEN,) * len(shape)) if type.dims is None else type
            for type, shape in zip(self._types, shapes, strict=True)
        )
        build = self._cached(self._builds, types)
        if build.fits(arguments):
            return build.call
        # Sizes that were taken as equal differ after all: one of them broadcasts.
        if len(self._exact_builds) >= _MOST_EXACT_BUILDS:
            self._exact_builds.clear()
        exact = tuple(TensorType(type.dtype, shape) for type, shape in zip(types, shapes, strict=True))
        return self._cached(self._exact_builds, exact).call

    def _cached(self, builds: dict[tuple[TensorType, ...], Build], types: tuple[TensorType, ...]) -> Build:
        if build := builds.get(types):
            return build
        with self._variables.lock, forks_held_off():
            build = builds[types] = builds.get(types) or self._build(types)
        return build


class RefusedSignature:
    """Stands for a signature that cannot be called."""

    def __init__(self, error: Error) -> None:
        self.error = error

    def prepare(self, *_: Any, **__: Any) -> Any:
        raise self.error

    __call__ = call = prepare
    host_ops = inputs = property(prepare)
