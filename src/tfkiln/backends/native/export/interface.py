"""A library's public names and types, which the header declares and `library.json` repeats for Python."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tfkiln.backends.native.codegen.elements import c_type
from tfkiln.core.elementwise import real_dtype
from tfkiln.core.quantized import Grid
from tfkiln.ir import Array, Module, Signature, TensorType, Value
from tfkiln.ir.dtypes import STRING
from tfkiln.passes.quantize.ends import grid_at_an_end
from tfkiln.tf.passes.ranks import assumption_about

MANIFEST = "library.json"

_RESERVED_MEMBERS = re.compile(
    "alignas|alignof|and|and_eq|asm|assert|auto|bitand|bitor|bool|break|case|catch|char|class|co_await|co_return|"
    "co_yield|compl|complex|concept|const|const_cast|consteval|constexpr|constinit|continue|decltype|default|delete|do|"
    "double|dynamic_cast|else|enum|errno|explicit|export|extern|false|float|for|friend|goto|i386|if|imaginary|inline|"
    "int|linux|long|mutable|namespace|new|noexcept|noreturn|not|not_eq|nullptr|operator|or|or_eq|private|protected|"
    "public|register|reinterpret_cast|requires|restrict|return|short|signed|sizeof|static|static_assert|static_cast|"
    "stderr|stdin|stdout|struct|switch|template|this|thread_local|throw|true|try|typedef|typeid|typename|typeof|union|"
    r"unix|unsigned|using|virtual|void|volatile|while|xor|xor_eq|\w+_t"
)
_RESERVED_LIBRARIES = re.compile(r"all|c|clean|example|install|kiln\w*|m|pthread|test|timer")


@dataclass(frozen=True)
class Port:
    """A member of a struct. An input `is_flat` if it was saved without a rank, and the model only reshapes it."""

    name: str
    member: str
    type: TensorType
    default: Array | None = None
    is_flat: bool = False
    grid: Grid | None = None
    """What its levels stand for, if it is a float tensor that was made int8."""

    @property
    def is_text(self) -> bool:
        return self.type.dtype == STRING

    @property
    def element(self) -> str:
        """C++ has no `_Complex`, so a complex number is two reals."""
        return c_type(real_dtype(self.type.dtype))


@dataclass(frozen=True)
class Entry:
    """A signature, whose function is `<library>_run_<identifier>`."""

    key: str
    identifier: str
    inputs: list[Port]
    outputs: list[Port]


def library_name(text: str) -> str:
    name = _identifier(text, "model")
    return f"model_{name}" if _RESERVED_LIBRARIES.fullmatch(name) else name


def identifiers(names: Iterable[str], stem: str) -> list[str]:
    """A different name for each, which is safe as a member in C and in C++."""
    chosen: dict[str, None] = {}
    for name in names:
        identifier = _identifier(name.removesuffix(":0"), stem)
        while identifier in chosen or _RESERVED_MEMBERS.fullmatch(identifier):
            identifier += "_"
        chosen[identifier] = None
    return list(chosen)


def _identifier(text: str, stem: str) -> str:
    words = re.findall(r"[a-z0-9]+", text.lower())
    return "_".join(words if words and words[0][0].isalpha() else [stem, *words])


def describe(key: str, identifier: str, signature: Signature, module: Module) -> Entry:
    function = module.functions[signature.function]

    def ports(names: Sequence[str], values: Sequence[Value], stem: str, defaults: dict[str, Array]) -> list[Port]:
        members = zip(names, identifiers(names, stem), values, strict=False)
        return [
            Port(name, member, value.type, defaults.get(name), grid=grid_at_an_end(value))
            for name, member, value in members
        ]

    inputs = ports(signature.inputs, function.arguments, "input", signature.defaults)
    inputs = [replace(port, is_flat=assumption_about(module, signature, port.name) == "flat") for port in inputs]
    return Entry(key, identifier, inputs, ports(signature.outputs, function.results, "output", {}))
