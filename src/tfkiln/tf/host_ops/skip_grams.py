"""LiteRT's SKIP_GRAM."""

from collections.abc import Iterator

import numpy as np

from tfkiln.ir import OPEN, Array
from tfkiln.tf.host_ops.registry import host_op


@host_op("_LiteRtSkipGram", shapes=lambda _: (OPEN,))
def skip_grams(text: Array, *, ngram_size: int, max_skip_size: int, include_all_ngrams: bool) -> Array:
    """The runs of words in the first string that skip only so many between neighbours, longest first."""
    words = text.flat[0].split()

    def extensions(run: list[int]) -> Iterator[list[int]]:
        if len(run) < ngram_size:
            for following in range(run[-1] + 1, min(run[-1] + max_skip_size + 2, len(words))):
                yield from extensions([*run, following])
        if include_all_ngrams or len(run) == ngram_size:
            yield run

    firsts = range(len(words) if 0 < ngram_size <= len(words) else 0)
    return np.fromiter((b" ".join(words[at] for at in run) for first in firsts for run in extensions([first])), object)
