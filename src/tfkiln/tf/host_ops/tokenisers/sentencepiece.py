"""SentencePiece, by the library that tensorflow-text wraps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfkiln.core import Tensor
from tfkiln.errors import InvalidError, UnsupportedError, import_extra
from tfkiln.ir import Array, DType, Op
from tfkiln.ir.dtypes import STRING
from tfkiln.tf.host_ops.arrays import each, joined, objects, rows_of, splits_of
from tfkiln.tf.host_ops.environment import Environment
from tfkiln.tf.host_ops.registry import host_op, scalar, shared

_LEAST_FOR_THREADS = 16


class Processor:
    """Holds the library's object, which NumPy would take for a sequence."""

    def __init__(self, model: bytes) -> None:
        try:
            self.library = import_extra("sentencepiece", "text").SentencePieceProcessor(model_proto=model)
        except RuntimeError as error:
            raise InvalidError(f"the SentencePiece model is damaged: {error}") from None

    def ends(self, add_bos: Array, add_eos: Array) -> tuple[list[int], list[int]]:
        """The ids that go before and after each row."""
        before, after = [self.library.bos_id()] * bool(add_bos), [self.library.eos_id()] * bool(add_eos)
        if -1 in (*before, *after):
            raise InvalidError("this SentencePiece model has no token to begin or to end a row with")
        return before, after

    def piece(self, id: int) -> bytes:
        if not 0 <= id < self.library.vocab_size():
            raise InvalidError(f"the id {id} is not among the vocabulary's {self.library.vocab_size()}")
        return str(self.library.id_to_piece(id)).encode()


@host_op("SentencepieceOp", shapes=scalar)
def processor(*, model: bytes, op: Op, host: Environment) -> Processor:
    return host.resource(op, lambda: Processor(model))


def _token_shapes(_: Tensor, x: Tensor, *__: Tensor, op: Op) -> list[Any]:
    if op.attrs.get("return_nbest"):
        raise UnsupportedError(
            "SentencePiece's n best tokenisations are not supported.", "Export with return_nbest=False."
        )
    return [(shared(),), (x.size + 1,), (shared(),), (shared(),)][: len(op.results)]


def _encode(model: Processor, x: Array, nbest: Array, alpha: Array, out_type: Any) -> list[Any]:
    """A row whose `nbest` is neither 0 nor 1 is sampled at random."""
    if np.isin(nbest, (0, 1)).all():
        threads = -1 if x.size >= _LEAST_FOR_THREADS else 1
        return list(model.library.encode(x.ravel().tolist(), out_type=out_type, num_threads=threads)) if x.size else []
    rows = zip(x.flat, np.broadcast_to(nbest, x.size).tolist(), np.broadcast_to(alpha, x.size).tolist(), strict=True)
    return [
        model.library.encode(
            data, out_type=out_type, enable_sampling=size not in (0, 1), nbest_size=size, alpha=smoothing
        )
        for data, size, smoothing in rows
    ]


@host_op("SentencepieceTokenizeOp", shapes=_token_shapes)
def tokenise(
    handle: Array,
    x: Array,
    nbest: Array,
    alpha: Array,
    add_bos: Array,
    add_eos: Array,
    reverse: Array,
    *,
    out_type: DType,
) -> tuple[Array, Array]:
    model: Processor = handle.item()
    before: Sequence[Any]
    after: Sequence[Any]
    before, after = model.ends(add_bos, add_eos)
    rows = _encode(model, x, nbest, alpha, str if out_type == STRING else int)
    if out_type == STRING:
        before, after = list(map(model.piece, before)), list(map(model.piece, after))
        rows = [list(map(str.encode, row)) for row in rows]
    rows = [[*before, *row, *after][:: -1 if reverse else 1] for row in rows]
    return joined(rows, out_type.numpy), splits_of(rows)


@host_op("SentencepieceTokenizeWithOffsetsOp", shapes=_token_shapes)
def tokenise_with_offsets(
    handle: Array,
    x: Array,
    nbest: Array,
    alpha: Array,
    add_bos: Array,
    add_eos: Array,
    reverse: Array,
    *,
    out_type: DType,
) -> tuple[Any, ...]:
    model: Processor = handle.item()
    before, after = model.ends(add_bos, add_eos)
    message = import_extra("sentencepiece.sentencepiece_pb2", "text").SentencePieceText
    rows = []
    for serialised in _encode(model, x, nbest, alpha, "serialized_proto"):
        row = [(id, model.piece(id), 0, 0) for id in before]
        row += [
            (piece.id, piece.piece.encode(), piece.begin, piece.end) for piece in message.FromString(serialised).pieces
        ]
        row += [(id, model.piece(id), 0, 0) for id in after]
        rows.append(row[:: -1 if reverse else 1])
    ids, pieces, begins, ends = ([token[part] for row in rows for token in row] for part in range(4))
    return objects(pieces) if out_type == STRING else ids, splits_of(rows), begins, ends


@host_op("SentencepieceDetokenizeOp", shapes=lambda _, __, splits, *___: (splits.size - 1,))
def detokenise(handle: Array, tokens: Array, splits: Array, _: Array, __: Array, reverse: Array) -> Array:
    """The tokens that begin and end a row have no text, so adding them changes nothing."""
    library, listed = handle.item().library, tokens.tolist()
    rows = rows_of([token.decode() for token in listed] if tokens.dtype.hasobject else listed, splits)
    return objects(library.decode(row[:: -1 if reverse else 1]).encode() if row else b"" for row in rows)


@host_op("SentencepieceVocabSizeOp", shapes=scalar)
def vocabulary_size(handle: Array) -> Any:
    return handle.item().library.vocab_size()


@host_op("SentencepieceIdToStringOp", shapes=lambda _, x: x.shape)
def piece_of(handle: Array, ids: Array) -> Array:
    return each(lambda id: handle.item().piece(int(id)), ids)


@host_op("SentencepieceStringToIdOp", shapes=lambda _, x: x.shape)
def id_of(handle: Array, pieces: Array) -> Array:
    return each(handle.item().library.piece_to_id, pieces, np.int32)
