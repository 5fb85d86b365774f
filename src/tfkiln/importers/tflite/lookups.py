"""The operators that look rows up or hash them, from LiteRT's early text models."""

import operator
from typing import Any, cast

import numpy as np

from tfkiln.importers.tflite.spelling import Spelling, check_dtypes, reads, unreadable
from tfkiln.ir import Value
from tfkiln.ir.dtypes import BOOL, F32, F64, I32, I64, STRING, U8


@reads("hashtable_lookup")
def _hashtable_lookup(tf: Spelling, wanted: Value, keys: Value, values: Value) -> list[Value]:
    """`keys` are sorted. Gives the rows, with zeros for a miss, and which were found."""
    whole = tf.giving(I32)
    places = tf.reshaped(whole("LowerBound", tf.reshaped(keys, 1, -1), tf.reshaped(wanted, 1, -1)), -1)
    places = whole("Minimum", places, whole("Sub", tf.size(keys, 0), 1))
    hits, rows = tf("Equal", whole("Gather", keys, places), wanted, to=BOOL), tf("Gather", values, places)
    return [tf("Select", hits, rows, tf("ZerosLike", rows)), tf("Cast", hits, to=U8)]


@reads("embedding_lookup_sparse")
def _embedding_lookup_sparse(tf: Spelling, *operands: Value, combiner: str) -> Value:
    check_dtypes(operands, [I32, I32, I32, F32, F32])
    return tf("_LiteRtSparseEmbedding", *operands, combiner=combiner)


@reads("skip_gram")
def _skip_gram(tf: Spelling, text: Value, **options: Any) -> Value:
    check_dtypes([text], [STRING])
    return tf("_LiteRtSkipGram", text, **options)


@reads("lsh_projection")
def _lsh_projection(tf: Spelling, seeds: Value, x: Value, weights: Value | None = None, *, type: str) -> Value:
    """A seed's bit is the sign of the weighted sum of the fingerprints that the rows of `x` have behind that seed."""
    if x.type.dtype == STRING or type == "UNKNOWN":
        raise unreadable("an LSH_PROJECTION of strings, or of no type")
    raw, real = tf.giving(U8), tf.giving(F64)
    functions, bits = map(operator.index, cast(tuple[int, int], tf.operand_shapes[0]))
    rows, count = tf.size(x, 0), functions * bits
    heads = raw("Tile", tf.reshaped(raw("Bitcast", seeds), count, 1, 4), tf("Pack", 1, rows, 1))
    tails = raw("Tile", tf.reshaped(raw("Bitcast", x), 1, rows, -1), [count, 1, 1])
    keys = tf.reshaped(raw("ConcatV2", heads, tails, 2), tf("Mul", rows, count), -1)
    prints = tf("Bitcast", raw("Fingerprint", keys, np.array(b"farmhash64", object)), to=I64)
    terms = tf.reshaped(real("Cast", prints), count, rows)
    scores = real("Sum", real("Mul", terms, real("Cast", weights)) if weights else terms, 1)
    signs = tf("Cast", real("Greater", scores, 0.0, to=BOOL))
    if type == "DENSE":
        return signs
    powers, offsets = 1 << np.arange(bits)[::-1], np.arange(functions) << bits
    codes = tf("Sum", tf("Mul", tf.reshaped(signs, functions, bits), powers.astype(np.int32)), 1)
    return tf("AddV2", codes, offsets.astype(np.int32))
