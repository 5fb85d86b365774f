"""The loss of connectionist temporal classification, and its gradient.

A path through a row's labels visits states: a blank, the first label, a blank, the second label, and so on.
"""

import math

from tfkiln import core
from tfkiln.core import Builder, Tensor
from tfkiln.ir import Dim
from tfkiln.ir.dtypes import I32
from tfkiln.tf.lowering import lowers
from tfkiln.tf.lowerings.host.rows import check_rising, largest, row_lengths
from tfkiln.tf.lowerings.operands import check_indices, ranked


def _log_sum(terms: Tensor, axis: int) -> Tensor:
    top = core.reduce(terms, "max", [axis], keepdims=True)
    top = core.select(top > -math.inf, top, 0)
    return core.squeeze(core.log(core.reduce(core.exp(terms - top), "sum", [axis], keepdims=True)) + top, [axis])


def _only(allowed: Tensor, scores: Tensor) -> Tensor:
    return core.select(allowed, scores, -math.inf)


def _shifted(x: Tensor, by: int, fill: float = -math.inf) -> Tensor:
    """Shifts along the states, so that each gets the value of the state `by` places before it."""
    return core.slice_along(core.pad_along(x, 1, max(by, 0), max(-by, 0), fill), 1, max(-by, 0), x.shape[1])


def _states(rows: Tensor, labels: Tensor, batch: Dim, blank: Tensor, collapse: bool) -> tuple[Tensor, Tensor]:
    """Each state's class, and each row's number of labels. Labels from `blank` up are padding at a row's end."""
    b = rows.builder
    check_indices(rows, batch, "a label's row")
    b.check(row_lengths(rows, batch) > 0, "a row has no labels")
    check_rising(rows, "the labels are not in the order of their rows")
    follows, earlier = core.equal(rows, _shifted(rows[None], 1, -1)[0]), _shifted(labels[None], 1, 0)[0]
    is_label = labels < blank
    b.check((labels >= 0) & ~(is_label & follows & (earlier >= blank)), "a label is not in [0, {})", blank)
    kept = core.nonzero(is_label & ~(follows & core.equal(labels, earlier)) if collapse else is_label)
    rows, labels = core.gather(rows, kept), core.gather(labels, kept)
    counts = row_lengths(rows, batch)
    width = 2 * b.dim(largest(counts)) + 1
    places = b.iota(rows.shape[0]) - core.gather(core.cumulative(counts, "sum", 0) - counts, rows)
    classes = core.scatter(core.broadcast_to(blank, (batch * width,)), rows * width + 2 * places + 1, labels)
    return core.reshape(classes, (batch, width)), counts


@lowers("CTCLoss")
def loss(
    b: Builder,
    logits: Tensor,
    indices: Tensor,
    labels: Tensor,
    lengths: Tensor,
    *,
    preprocess_collapse_repeated: bool,
    ctc_merge_repeated: bool,
    ignore_longer_outputs_than_inputs: bool,
) -> list[Tensor]:
    steps, batch, count = ranked(logits, 3, "the logits").shape
    lengths, blank = core.conform(lengths, [batch], "the lengths")[:, None], b.from_dims(count - 1)
    b.check((lengths >= 0) & (lengths <= steps), "a sequence's length is not in [0, {}]", b.from_dims(steps))
    rows = core.conform(indices, (labels.size, 2), "the labels' indices")[:, 0].astype(I32)
    classes, sizes = _states(rows, labels, batch, blank, preprocess_collapse_repeated)
    fits = sizes[:, None] <= lengths
    if not ignore_longer_outputs_than_inputs:
        b.check(fits, "a row has more labels than steps")

    scores = core.log_softmax(logits)
    emitted = core.transpose(core.gather(core.transpose(scores, [1, 0, 2]), classes, 2, batch_dims=1), [1, 0, 2])
    is_blank, states = core.equal(classes, blank), b.iota(classes.shape[1])
    may_stay = is_blank | b.constant(ctc_merge_repeated)
    may_skip = ~is_blank & core.not_equal(classes, _shifted(classes, 2, -1)) if ctc_merge_repeated else ~is_blank
    certain = b.zeros(classes.shape, logits.dtype)
    at_the_end = _only((states <= 2 * sizes[:, None]) & (states >= 2 * sizes[:, None] - 1), certain)

    def forward(step: Tensor, ahead: Tensor, history: Tensor) -> list[Tensor]:
        ways = [_only(may_stay, ahead), _shifted(ahead, 1), _only(may_skip, _shifted(ahead, 2))]
        ahead = core.select(step < lengths, _log_sum(core.stack(ways), 0) + core.gather(emitted, step), ahead)
        return [ahead, core.dynamic_update_slice(history, ahead[None], [step])]

    def backward(iteration: Tensor, behind: Tensor, history: Tensor) -> list[Tensor]:
        step = steps - 1 - iteration
        history = core.dynamic_update_slice(history, (core.gather(history, step) + behind)[None], [step])
        onward = behind + core.gather(emitted, step)
        ways = [_only(may_stay, onward), _shifted(onward, -1), _shifted(_only(may_skip, onward), -2)]
        return [core.select(step < lengths, _log_sum(core.stack(ways), 0), behind), history]

    last, history = core.for_loop(b, steps, forward, [_only(core.equal(states, 0), certain), emitted])
    total = _log_sum(last + at_the_end, 1)[:, None]
    through = core.for_loop(b, steps, backward, [at_the_end, history])[1]
    visits = core.transpose(core.select(total > -math.inf, core.exp(through - total), 0), [1, 0, 2])
    expected = core.matmul(visits, core.equal(classes[..., None], b.iota(count)).astype(logits.dtype))
    is_live = fits & (b.iota(steps)[:, None, None] < lengths)
    gradient = core.select(is_live, core.exp(scores) - core.transpose(expected, [1, 0, 2]), 0)
    return [core.select(fits & (lengths > 0), -total, 0)[:, 0], gradient]
