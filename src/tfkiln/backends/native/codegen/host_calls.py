"""A call from compiled code back to the host, so that a loop with a host op in it can stay in C.

The first operand names a session of `runtime/callbacks.py`, which the context's `call_host` passes the call on to.
`words` has the address and then the sizes of each other operand, followed by room for the same of each result.
"""

from tfkiln.backends.native.codegen.scopes import Scope
from tfkiln.backends.native.codegen.steps import fail
from tfkiln.ir import Op
from tfkiln.ir.dims import symbol_name


def write_host_call(scope: Scope, op: Op) -> None:
    session, *operands = op.operands
    words = [word for x in operands for word in (f"(intptr_t){scope.address(x)}", *map(scope.size, x.type.shape))]
    starts = []
    for result in op.results:
        starts.append(len(words))
        words += ["0"] * (1 + len(result.type.shape))
    table = scope.variable("int64_t *", f"(int64_t[]){{{', '.join(words) or 0}}}")
    call = f"context->call_host(context->cancellation.user, {scope.element(session)}, {op.attrs['number']}, {table})"
    with scope.sizes.scope(f"if (!{call})"):
        fail(scope, "KILN_CHECK_FAILED", "a host op failed", [])
    places = {
        symbol_name(dim): at
        for result, start in zip(op.results, starts, strict=True)
        for at, dim in enumerate(result.type.shape, start + 1)
    }
    for symbol in op.binds:
        scope.sizes.declare(symbol, f"{table}[{places[symbol]}]")
    for result, start in zip(op.results, starts, strict=True):
        sizes = enumerate(result.type.shape, start + 1)
        if wrong := " || ".join(f"{table}[{at}] != {scope.size(dim)}" for at, dim in sizes):
            with scope.sizes.scope(f"if ({wrong})"):
                fail(scope, "KILN_CHECK_FAILED", "a host op gave another shape than the model records", [])
        scope.make_room(result)
        scope.lines.add(f"memcpy({scope.address(result)}, (const void *){table}[{start}], {scope.bytes(result)});")
