import numpy as np
import pytest
import tensorflow as tf
from support.harness import agrees, both_raise, normal

LOGITS = normal(6, 4, 4)
LABELS = np.int32([[1, 1, 2], [0, 2, -1], [1, -1, -1], [2, 2, 3]])


def ctc_loss(**options):
    def function(logits, labels, lengths):
        at = tf.where(labels >= 0)
        sparse = {"labels_indices": at, "labels_values": tf.gather_nd(labels, at)}
        return tf.raw_ops.CTCLoss(inputs=logits, **sparse, sequence_length=lengths, **options)

    return function


@pytest.mark.usefixtures("quick_on_reference")
@pytest.mark.parametrize("options", [{}, {"ctc_merge_repeated": False}, {"preprocess_collapse_repeated": True}])
def test_loss_and_gradient(options):
    agrees(ctc_loss(**options), LOGITS, LABELS, np.int32([6, 2, 3, 5]), shapes=["open"])


@pytest.mark.usefixtures("quick_on_reference")
def test_labels_that_do_not_fit():
    too_short = LOGITS, LABELS, np.int32([2, 0, 0, 4])
    agrees(ctc_loss(ignore_longer_outputs_than_inputs=True), *too_short, shapes=["open"])


def test_more_labels_than_steps_is_an_error():
    both_raise(ctc_loss(), LOGITS, LABELS, np.int32([2, 6, 6, 6]), match="more labels", shapes=["open"])
