"""The C function for the elementwise ops that a layer takes in. `kernels/map.h` has its signature."""

from tfkiln.backends.native.codegen.elements import literal
from tfkiln.backends.native.codegen.text import Lines
from tfkiln.backends.native.codegen.vectors import VECTOR_TYPES, splat, vector_form
from tfkiln.backends.native.schedule.nests import Node
from tfkiln.backends.native.select.calls import Expression, Reading

MAP_PARAMETERS = "(const kiln_operand *operands, kiln_range rows, kiln_range columns, float *y, ptrdiff_t y_row)"


def map_body(expression: Expression) -> str:
    """Whole vectors and the rest of a row have a copy of the statements each."""
    lines = Lines()
    lines.add("const ptrdiff_t count = columns.end - columns.begin;")
    lines.add(*(f"const kiln_operand operand{at} = operands[{at}];" for at in range(len(expression.readings))))
    with lines.block("for (ptrdiff_t row = rows.begin; row < rows.end; row++, y += y_row)"):
        for at, reading in enumerate(expression.readings):
            lines.add(f"const float *const x{at} = {_row_of(f'operand{at}', reading)};")
        lines.add("ptrdiff_t i = 0;")
        with lines.block("for (; i + KILN_LANES <= count; i += KILN_LANES)"):
            _write_statements(lines, expression, "KILN_LANES")
        with lines.block("if (i < count)"):
            _write_statements(lines, expression, "(count - i) & (KILN_LANES - 1)")
    return str(lines)


def _row_of(operand: str, reading: Reading) -> str:
    row = "row" + f" / {operand}.repeat" * reading.repeats + f" % {operand}.period" * reading.wraps
    column = "" if reading.is_scalar else " + columns.begin"
    return f"{operand}.matrix.values + ({row} * {operand}.matrix.row{column})"


def _write_statements(lines: Lines, expression: Expression, lanes: str) -> None:
    for number, node in enumerate(expression.nodes):
        lines.add(f"const {VECTOR_TYPES[node.dtype]} t{number} = {_form(expression, node, lanes)};")
    lines.add(f"vstore_first(y + i, t{len(expression.nodes) - 1}, {lanes});")


def _form(expression: Expression, node: Node, lanes: str) -> str:
    if node.kind == "literal":
        return splat(literal(node.detail, node.dtype), node.dtype)
    if node.kind != "load":
        source = expression.nodes[node.operands[-1]].dtype
        form = vector_form(node.kind, node.dtype, [f"t{at}" for at in node.operands], source)
        assert form is not None, f"{node.kind} of {source} has no vector form"
        return form
    if node.detail is None:
        return f"vload_first(y + i, {lanes}, 0)"
    reading = expression.readings[node.detail]
    if reading.is_short:
        lanes = f"kiln_most(kiln_least({lanes}, operand{node.detail}.columns - columns.begin - i), 0)"
    return f"vsplat(*x{node.detail})" if reading.is_scalar else f"vload_first(x{node.detail} + i, {lanes}, 0)"
