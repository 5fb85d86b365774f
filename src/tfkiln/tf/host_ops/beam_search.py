"""Beam search for connectionist temporal classification. The last class is the blank."""

from __future__ import annotations

import heapq
import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tfkiln.core import Tensor
from tfkiln.errors import InvalidError
from tfkiln.ir import OPEN, Array
from tfkiln.tf.host_ops.arrays import require_rank, sparse_rows
from tfkiln.tf.host_ops.registry import host_op, sparse

_NEVER = -math.inf


@dataclass(eq=False)
class _Prefix:
    """A sequence of labels, with the log probability that the steps so far spell it, ending in a blank or not."""

    parent: _Prefix | None = None
    label: int = -1
    on_blank: float = _NEVER
    on_label: float = _NEVER
    total: float = _NEVER
    children: dict[int, _Prefix] = field(default_factory=dict)

    def __lt__(self, other: _Prefix) -> bool:
        return self.total < other.total

    def labels(self) -> list[int]:
        labels, prefix = [], self
        while prefix.parent:
            labels.append(prefix.label)
            prefix = prefix.parent
        return labels[::-1]


def _advance(beam: list[_Prefix], scores: Array, width: int) -> list[_Prefix]:
    """One step, from a beam that is sorted best first to another."""
    before = {prefix: (prefix.total, prefix.on_blank) for prefix in beam}
    for prefix in beam:
        if prefix.parent in before:
            total, on_blank = before[prefix.parent]
            arriving = on_blank if prefix.label == prefix.parent.label else total
            prefix.on_label = np.logaddexp(prefix.on_label, arriving)
        prefix.on_label += scores[prefix.label]
        prefix.on_blank = prefix.total + scores[-1]
        prefix.total = np.logaddexp(prefix.on_blank, prefix.on_label)
    best = sorted(beam)

    def floor() -> float:
        return best[0].total if len(best) == width else _NEVER

    for prefix in beam:
        if prefix not in before or before[prefix][0] <= floor():
            continue
        total, on_blank = before[prefix]
        promising = np.flatnonzero(scores[:-1] + total > floor()).tolist()
        for label in sorted({*promising, *(label for label, child in prefix.children.items() if child in before)}):
            child = prefix.children.setdefault(label, _Prefix(prefix, label))
            if child.total > _NEVER:
                continue
            score = scores[label] + (on_blank if label == prefix.label else total)
            if score <= floor():
                # As in TensorFlow, a prefix that has left the beam and cannot return is not extended.
                before.pop(child, None)
                continue
            child.on_blank, child.on_label, child.total = _NEVER, score, score
            heapq.heappush(best, child)
            if len(best) > width:
                heapq.heappop(best).total = _NEVER
    return sorted(best, reverse=True)


def _shapes(logits: Tensor, _: Tensor, *, top_paths: int) -> list[Any]:
    paths = [sparse((logits.shape[1], OPEN), path) for path in range(top_paths)]
    return [*itertools.chain(*zip(*paths, strict=True)), (logits.shape[1], top_paths)]


@host_op("CTCBeamSearchDecoder", shapes=_shapes)
def decode(logits: Array, lengths: Array, *, beam_width: int, top_paths: int, merge_repeated: bool) -> list[Any]:
    require_rank(logits, 3, "the logits")
    if lengths.shape != logits.shape[1:2] or np.any(lengths > len(logits)):
        raise InvalidError(f"the lengths do not fit logits of shape {list(logits.shape)}")
    scores = logits - np.logaddexp.reduce(logits, 2, np.float64, keepdims=True)
    winners = []
    for sequence, length in enumerate(lengths.clip(0)):
        beam = [_Prefix(on_blank=0, total=0)]
        for step in scores[:length, sequence]:
            beam = _advance(beam, step, beam_width)
        if len(beam) < top_paths:
            raise InvalidError(f"the beam holds {len(beam)} paths, fewer than the {top_paths} that are asked for")
        winners.append(beam[:top_paths])

    def spelt(prefix: _Prefix) -> list[int]:
        return [label for label, _ in itertools.groupby(prefix.labels())] if merge_repeated else prefix.labels()

    paths = [sparse_rows([spelt(beam[path]) for beam in winners], np.int64) for path in range(top_paths)]
    totals = np.reshape([prefix.total for beam in winners for prefix in beam], (len(winners), top_paths))
    return [*itertools.chain(*zip(*paths, strict=True)), totals]
