"""The TensorList ops."""

from dataclasses import replace

from tfkiln import core
from tfkiln.core import Builder, Lowered, Tensor
from tfkiln.core.lists.columns import Even, Uneven, counting
from tfkiln.core.lists.shapes import Hint, fitted, full_shape, hint_of, known_size
from tfkiln.core.lists.tensor_list import TensorList
from tfkiln.errors import InvalidError, UnsupportedError
from tfkiln.ir import OPEN, DType, Op, PartialShape, TensorType
from tfkiln.ir.dtypes import I32, I64, VARIANT
from tfkiln.tf.lowering import keep, lowers
from tfkiln.tf.lowerings.lists.ragged_rows import Rows, holds_ragged


@lowers("EmptyTensorList")
def empty(b: Builder, element_shape: Tensor, max_num_elements: Tensor, *, element_dtype: DType) -> TensorList:
    return TensorList(element_dtype, b.constant(0, I32), _scalar(max_num_elements), hint_of(element_shape))


@lowers("TensorListReserve")
def reserve(b: Builder, element_shape: Tensor, num_elements: Tensor, *, element_dtype: DType) -> TensorList:
    reserved = TensorList.unset(element_dtype, _length(b, num_elements), hint := hint_of(element_shape))
    if hint is None or element_dtype == VARIANT or any(known_size(size) is None for size in hint):
        return reserved
    return replace(reserved, storage=Even.empty(reserved.length, full_shape(b, hint), element_dtype))


@lowers("TensorListFromTensor")
def from_tensor(b: Builder, tensor: Tensor, element_shape: Tensor) -> TensorList:
    hint = hint_of(element_shape)
    rows = fitted(_rows(tensor, hint), hint, 1)
    return replace(TensorList.unset(rows.dtype, b.from_dims(rows.shape[0]), hint), storage=Even.of(rows))


@lowers("TensorListSplit")
def split(b: Builder, tensor: Tensor, element_shape: Tensor, lengths: Tensor) -> TensorList:
    hint, lengths = hint_of(element_shape), _vector(lengths)
    tensor, (count,) = _rows(tensor, hint and hint[1:]), lengths.shape
    b.check(lengths >= 0, "cannot split into lengths {}", lengths)
    b.check(
        core.equal(core.reduce(lengths, "sum"), tensor.shape[0]), "lengths {} do not add up to the tensor's", lengths
    )
    pieces = TensorList.unset(tensor.dtype, b.from_dims(count), hint)
    if lengths.splat is None:
        return replace(pieces, storage=Uneven.split(tensor, lengths))
    return replace(pieces, storage=Even.of(core.reshape(tensor, (count, int(lengths.splat), *tensor.shape[1:]))))


@lowers("TensorListScatter")
def scatter(b: Builder, tensor: Tensor, indices: Tensor, element_shape: Tensor) -> TensorList:
    return scatter_sized(b, tensor, indices, element_shape, b.constant(-1, I32))


@lowers("TensorListScatterV2")
def scatter_sized(b: Builder, tensor: Tensor, indices: Tensor, element_shape: Tensor, count: Tensor) -> TensorList:
    count, indices = _scalar(count), _vector(indices)
    b.check(count >= -1, "a list cannot have {} elements", count)
    target = TensorList.unset(tensor.dtype, core.maximum(count, 0), hint_of(element_shape))
    if known_size(count) is not None:
        return scatter_into(b, target, tensor, indices, _fixed_size=True)
    b.check((count < 0) | (indices < count), "there is no element {} in a list of {}", indices, count)
    return scatter_into(b, target, tensor, indices)


@lowers("TensorListScatterIntoExistingList")
def scatter_into(
    b: Builder, handle: Lowered, tensor: Tensor, indices: Tensor, *, _fixed_size: bool = False
) -> TensorList:
    """`_fixed_size` is for a TensorArray that may not grow."""
    target, indices = as_list(handle, tensor.dtype), _vector(indices)
    if not _fixed_size:
        count = counting(indices)
        target = target.extended(core.reduce(indices, "max") + 1 if count is None else b.from_dims(count))
    target.check_bounds(indices)
    return target.scatter(indices, _rows(tensor, target.declared))


@lowers("TensorListGetItem")
def get_item(b: Builder, handle: Lowered, index: Tensor, element_shape: Tensor, *, element_dtype: DType) -> Lowered:
    return as_list(handle, element_dtype).get(_scalar(index), hint_of(element_shape))


@lowers("TensorListSetItem")
def set_item(
    b: Builder, handle: Lowered, index: Tensor, item: Lowered, *, resize_if_index_out_of_bounds: bool
) -> TensorList:
    target, index = as_list(handle, item.dtype), _scalar(index)
    if resize_if_index_out_of_bounds:
        return target.set_or_extend(index, _item(item, target.declared))
    return target.set(index, _item(item, target.declared))


@lowers("TensorListPushBack")
def push_back(b: Builder, handle: Lowered, item: Lowered) -> TensorList:
    target = as_list(handle, item.dtype)
    return target.push(_item(item, target.declared))


@lowers("TensorListPopBack")
def pop_back(b: Builder, handle: Lowered, element_shape: Tensor, *, element_dtype: DType) -> tuple[Lowered, Lowered]:
    return as_list(handle, element_dtype).pop(hint_of(element_shape))


@lowers("TensorListStack")
def stack(b: Builder, handle: Lowered, element_shape: Tensor, *, element_dtype: DType, num_elements: int) -> Lowered:
    source = as_list(handle, element_dtype)
    if holds_ragged(source):
        return Rows(source)
    if num_elements < 0:
        return source.gather(b.iota(b.dim(source.length)), hint_of(element_shape))
    b.check(core.equal(source.length, num_elements), f"this list has {{}} elements, not {num_elements}", source.length)
    return source.gather(b.iota(num_elements), hint_of(element_shape))


@lowers("TensorListGather")
def gather(b: Builder, handle: Lowered, indices: Tensor, element_shape: Tensor, *, element_dtype: DType) -> Tensor:
    source, indices = as_list(handle, element_dtype), _vector(indices)
    source.check_bounds(indices)
    return source.gather(indices, hint_of(element_shape))


@lowers("TensorListConcat")
def concat(b: Builder, handle: Lowered, *, element_dtype: DType, element_shape: PartialShape) -> list[Tensor]:
    dims = element_shape.dims
    shape = b.from_dims(-1 if dims is None else [-1 if dim == OPEN else dim for dim in dims])
    return concat_sized(b, handle, shape, b.zeros([0], I64), element_dtype=element_dtype)


@lowers("TensorListConcatV2")
def concat_sized(
    b: Builder, handle: Lowered, element_shape: Tensor, leading_dims: Tensor, *, element_dtype: DType
) -> list[Tensor]:
    unset_lengths = None if leading_dims.size == 0 else _vector(leading_dims)
    joined, lengths = as_list(handle, element_dtype).concat(hint_of(element_shape), unset_lengths)
    return [joined, lengths.astype(I64)]


@lowers("TensorListResize")
def resize(b: Builder, handle: Lowered, size: Tensor) -> TensorList:
    size = _scalar(size)
    b.check(size >= 0, "a list cannot have {} elements", size)
    return as_list(handle).resized(size)


@lowers("TensorListLength")
def length(b: Builder, handle: Lowered) -> Tensor:
    return as_list(handle).length


@lowers("TensorListElementShape")
def declared_shape(b: Builder, handle: Lowered, *, shape_type: DType) -> Tensor:
    declared = as_list(handle).declared
    if not declared:
        return b.constant(-1 if declared is None else [], shape_type)
    return core.stack(declared).astype(shape_type)


def as_list(handle: Lowered, dtype: DType | None = None) -> TensorList:
    if not isinstance(handle, TensorList):
        raise UnsupportedError(
            "this list comes from an input or from a host op, such as a dataset's.",
            "Pass its elements as one tensor, and unstack that.",
        )
    if dtype not in (None, handle.element_dtype):
        raise InvalidError(f"this list holds {handle.element_dtype}, not {dtype}")
    return handle


def _scalar(x: Tensor) -> Tensor:
    return core.reshape(_ranked(x, 0), ()).astype(I32)


def _vector(x: Tensor) -> Tensor:
    return core.flatten(_ranked(x, 1)).astype(I32)


def _length(b: Builder, count: Tensor) -> Tensor:
    """The length, bound as a size, so that the list's buffer and its stacked tensor are known to be equally long."""
    return b.from_dims(b.dim(_scalar(count)))


def _item(item: Lowered, declared: Hint) -> Lowered:
    return _ranked(item, None if declared is None else len(declared)) if isinstance(item, Tensor) else item


def _rows(tensor: Tensor, hint: Hint) -> Tensor:
    rows = _ranked(tensor, None if hint is None else 1 + len(hint))
    if rows.rank == 0:
        raise InvalidError("a scalar cannot be cut into the elements of a list")
    return rows


def _ranked(x: Tensor, rank: int | None) -> Tensor:
    """`x` with this rank. If its rank is not known, the host checks it at run time."""
    if x.type.dims is not None:
        return x
    if rank is None:
        raise UnsupportedError(
            "the rank of this list's elements is known only at run time.",
            "Give the list an element_shape, or the model's inputs a rank with --shape.",
        )
    shape = (OPEN,) * rank
    check = Op("tf.EnsureShape", attrs={"shape": PartialShape(shape), "T": x.dtype})
    return keep(x.builder, check, [x], [TensorType(x.dtype, shape)])[0]
