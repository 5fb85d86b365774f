"""Attention: two products of computed tensors, with a softmax between them."""

from dataclasses import dataclass, field

from tfkiln import core
from tfkiln.analysis import regrouping
from tfkiln.backends.native.select.calls import Field, Struct, struct
from tfkiln.backends.native.select.plan import Plan
from tfkiln.backends.native.select.views import View, view_of
from tfkiln.core import Tensor
from tfkiln.ir import Dim, Op, Shape, Value
from tfkiln.ir.dims import product
from tfkiln.ir.dtypes import F32

_MOST_STEPS = 6
_ADD, _MULTIPLY, _KEEP = "KILN_ADD_TO_SCORES", "KILN_MULTIPLY_SCORES", "KILN_KEEP_SCORES"


@dataclass(frozen=True)
class _Step:
    """`kiln_score_step`. `by` is a number, or a tensor that broadcasts to `shape` and is perhaps `negated`."""

    kind: str
    by: Value | float
    shape: Shape
    negated: bool = False
    elsewhere: float | None = None


@dataclass
class _Scores:
    """What goes into a softmax: a product, or its transpose, and the steps that are taken from it, in order."""

    product: Op | None = None
    transposed: bool = False
    steps: list[_Step] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


def select_attention(plan: Plan, softmax: Op) -> None:
    """matmul(softmax(matmul(q, k') * scale + mask), v), with any few scales and masks"""
    scores, weights, between = _trace_scores(plan, softmax), softmax.result, []
    while (second := plan.next_op(weights)) and second.name == "core.reshape":
        between.append(second)
        weights = second.result
    first = scores.product
    if not first or not second or second.name != "core.matmul" or second.operands.count(weights) != 1:
        return
    if second.operands[0] is not weights or second.attrs["transpose_x"]:
        return
    b = plan.builder(second)
    q, k = _oriented(b.wrap(first.operands[0]), first.attrs["transpose_x"]), b.wrap(first.operands[1])
    k, v = (
        _oriented(k, not first.attrs["transpose_y"]),
        _oriented(b.wrap(second.operands[1]), second.attrs["transpose_y"]),
    )
    q, k = (k, q) if scores.transposed else (q, k)
    stack, (queries, key_size), (keys, value_size) = product(q.shape[:-2]), q.shape[-2:], v.shape[-2:]
    lined_up = softmax.result.type.shape[-1] == keys == k.shape[-2] and weights.type.shape[-2] == queries
    if not lined_up or not stack == product(k.shape[:-2]) == product(v.shape[:-2]):
        return
    if not isinstance(key_size, int) or not isinstance(value_size, int):
        return

    inputs = {"q": q, **_old_and_new(k, v)}
    steps, scale = scores.steps, 1.0
    if steps and steps[0].kind == _MULTIPLY and isinstance(number := steps[0].by, float):
        steps, scale = steps[1:], number
    fields: dict[str, Field | None] = {}
    for at, step in enumerate(steps):
        fields[f"steps[{at}].kind"] = step.kind
        fields[f"steps[{at}].number"] = step.by if isinstance(step.by, float) else step.elsewhere
        if not isinstance(step.by, float):
            by = b.wrap(step.by)
            by = (~by if step.negated else by).astype(F32) if step.kind == _KEEP else -by if step.negated else by
            inputs[f"steps[{at}].by"] = _spread(by, step.shape, (*q.shape[:-1], keys))
    views = {name: view_of(tensor.value, second.block) for name, tensor in inputs.items()}
    sizes = {name: tensor.shape[-2:] for name, tensor in inputs.items()} | {"y": (queries, value_size)}
    after, written = _trace_output(plan, second)
    batch, heads = _split_stack(stack, [*views.values(), written], [*(sizes[name] for name in views), sizes["y"]])
    described = {
        name: _describe_heads(view, (batch, heads, *sizes[name]))
        or _describe_dense(inputs[name].value, heads, sizes[name])
        for name, view in views.items()
    }
    y = _describe_heads(written, (batch, heads, *sizes["y"]))
    layer = struct(
        "kiln_attention_layer",
        batch=batch,
        heads=heads,
        queries=queries,
        keys=keys,
        new_keys=sizes["new_k"][0] if "new_k" in sizes else None,
        key_size=key_size,
        value_size=value_size,
        scale=scale,
        step_count=len(steps),
        **fields,
        **described,
        y=y or _describe_dense(second.result, heads, sizes["y"]),
    )
    covered = [softmax, *scores.ops, *between, second, *(after if y else [])]
    plan.call(
        "kiln_attention", layer, covered[-1].result, covered, 256 * (key_size + value_size) + 128 * (value_size + 16)
    )


def _oriented(x: Tensor, transposed: bool) -> Tensor:
    return core.move_axis(x, -1, -2) if transposed else x


def _old_and_new(k: Tensor, v: Tensor) -> dict[str, Tensor]:
    """Keys and values, without the concatenation that joins a cache to those of the latest tokens."""
    first, second = _two_parts(k), _two_parts(v)
    if first and second and first[0].shape[-2] == second[0].shape[-2]:
        return {"k": first[0], "new_k": first[1], "v": second[0], "new_v": second[1]}
    return {"k": k, "v": v}


def _two_parts(x: Tensor) -> list[Tensor]:
    reshape = x.value.producer("core.reshape")
    concat = (reshape.operands[0] if reshape else x.value).producer("core.concat")
    if concat is None or len(concat.operands) != 2 or concat.result.type.shape[concat.attrs["axis"] :] != x.shape[-2:]:
        return []
    return x.builder.operands(concat)


def _trace_scores(plan: Plan, softmax: Op) -> _Scores:
    scores, x = _Scores(), softmax.operands[0]
    while (op := x.op) and op not in plan.claimed and plan.next_op(x):
        scores.ops.append(op)
        inner = _inner_operand(op)
        if op.name == "core.matmul":
            scores.product = op
        if inner is None or not _step_back(scores, op, inner):
            break
        x = inner
    return scores


def _inner_operand(op: Op) -> Value | None:
    """The operand through which a product may be reached."""
    if op.name in ("core.reshape", "core.transpose"):
        return op.operands[0]
    if op.name == "core.select":
        return next((x for x in op.operands[1:] if x.type == op.result.type and x.constant is None), None)
    if op.name not in ("core.add", "core.sub", "core.mul", "core.div") or op.operands[0] is op.operands[1]:
        return None
    candidates = op.operands[:1] if op.kind in ("sub", "div") else op.operands
    return next((x for x in candidates if x.type == op.result.type and x.constant is None and x.sole_user), None)


def _step_back(scores: _Scores, op: Op, inner: Value) -> bool:
    shape = op.result.type.shape
    if op.kind == "transpose":
        scores.transposed = not scores.transposed
        return tuple(op.attrs["axes"]) == (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
    if op.kind == "reshape":
        return not scores.transposed or shape[-2:] == inner.type.shape[-2:]
    left, right = op.operands[-2:]
    other = right if left is inner else left
    number = float(other.constant.item()) if other.constant is not None and other.constant.size == 1 else None
    kind = _MULTIPLY if op.kind in ("mul", "div") else _ADD
    if len(scores.steps) == _MOST_STEPS or (scores.transposed and (number is None or op.kind == "select")):
        return False
    if op.kind == "select" and number is not None:
        step = _Step(_KEEP, op.operands[0], shape, negated=right is inner, elsewhere=number)
    elif op.kind not in ("select", "div") and number is None:
        step = _Step(kind, other, shape, negated=op.kind == "sub")
    elif op.kind != "div" and number is not None:
        step = _Step(kind, -number if op.kind == "sub" else number, shape)
    elif number is not None and regrouping.may_invert(number, op.result):
        step = _Step(kind, 1 / number, shape)
    else:
        return False
    scores.steps.insert(0, step)
    return True


def _spread(x: Tensor, full: Shape, shape: Shape) -> Tensor:
    return x.builder.emit("reshape", x.builder.emit("broadcast", x, shape=full), shape=shape)


def _trace_output(plan: Plan, second: Op) -> tuple[list[Op], View]:
    """The ops up to a transpose of the attention's result, and where in that transpose each element lands."""
    ops, x = list[Op](), second.result
    while (op := plan.next_op(x)) and op.name in ("core.reshape", "core.transpose"):
        ops.append(op)
        x = op.result
        if op.kind == "transpose":
            axes = op.attrs["axes"]
            if view := View.whole(x).transposed(x.type.shape, sorted(range(len(axes)), key=axes.__getitem__)):
                return ops, view
            break
    return [], View.whole(second.result)


def _split_stack(stack: Dim, views: list[View], sizes: list[Shape]) -> tuple[Dim, Dim]:
    """The batch and the heads that let the most tensors be used where they are."""
    outer = dict.fromkeys([1, *(view.runs[0][0] for view in views if view.runs)])
    splits = [(batch, stack // batch) for batch in outer if batch * (stack // batch) == stack]

    def in_place(split: tuple[Dim, Dim]) -> int:
        return sum(_describe_heads(view, (*split, *size)) is not None for view, size in zip(views, sizes, strict=True))

    return max(splits or [(1, stack)], key=in_place)


def _describe_heads(view: View, shape: Shape) -> Struct | None:
    """`kiln_heads`, if the elements of each row are neighbours."""
    strides = view.strides(shape)
    if strides is None or 1 not in (strides[3], shape[3]):
        return None
    return struct(values=view.start, batch=strides[0], head=strides[1], row=strides[2])


def _describe_dense(value: Value, heads: Dim, matrix: Shape) -> Struct:
    return struct(values=value, batch=heads * product(matrix), head=product(matrix), row=matrix[1])
