"""The C that calls text kernels."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from tfkiln.backends.native import vocabulary
from tfkiln.backends.native.codegen.scopes import Scope
from tfkiln.backends.native.codegen.text import string_literal
from tfkiln.backends.native.text.calls import CHECKED_TEXT_CALL, OPEN_TEXT, TEXT_CALL, Address, Literal
from tfkiln.ir import Op
from tfkiln.ir.dtypes import STRING

_FOLDER = Path(__file__).parent / "kernels"
_ALSO_NEEDED = {"text_csv.c": ["text_numbers.c"]}


@cache
def _sources() -> dict[str, str]:
    """The file that defines each kernel."""
    definition = re.compile(r"^KILN_API kiln_status (\w+)\(", re.MULTILINE)
    return {name: path.name for path in _FOLDER.glob("*.c") for name in definition.findall(path.read_text())}


def _write_opening(scope: Scope, op: Op) -> None:
    """The heap takes the slot after those of the function's buffers."""
    unit, slot = scope.unit, scope.memory.slot_count
    unit.sources.add("text.c")
    unit.slot_count = max(unit.slot_count, slot + 1)
    scope.make_room(op.result)
    text, pool = scope.address(op.result), scope.address(op.operands[0])
    scope.lines.add(f"kiln_open_text((kiln_text *){text}, context, thread, {slot}, {pool});")


def _write_call(scope: Scope, op: Op) -> None:
    def spelt(argument: Any) -> str:
        if isinstance(argument, Literal):
            return f"({argument.type}){{{', '.join(map(spelt, argument.items))}}}"
        if isinstance(argument, Address):
            return scope.address((op.results if argument.is_result else op.operands)[argument.index])
        return argument if isinstance(argument, str) else scope.size(argument)

    function = op.attrs["function"]
    source = _sources()[function]
    scope.unit.sources.update([source, *_ALSO_NEEDED.get(source, ())])
    for result in op.results:
        if result.type.dtype == STRING and vocabulary.is_scalar(result):
            scope.declare_scalar(result, "{NULL, 0}")
        else:
            scope.make_room(result)
    text = f"kiln_in_layer((kiln_text *){scope.address(op.operands[0])}, {string_literal(str(op.location))})"
    scope.lines.add(f"KILN_TRY({function}({', '.join([text, *map(spelt, op.attrs['arguments'])])}));")


TEXT_STEPS = {OPEN_TEXT: _write_opening, TEXT_CALL: _write_call, CHECKED_TEXT_CALL: _write_call}
