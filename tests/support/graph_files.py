"""Small SavedModels, for tests of what happens to files."""

import tensorflow as tf


def save(path, function, shape, dtype=tf.float32, kept=(), keys=("serving_default",)):
    """A SavedModel of y = function(x). `kept` are the variables, tables and assets that it uses."""
    module = tf.Module()
    module.kept = list(kept)
    module.call = tf.function(lambda x: {"y": function(x)}, input_signature=[tf.TensorSpec(shape, dtype, "x")])
    tf.saved_model.save(module, str(path), dict.fromkeys(keys, module.call))
    return path


def save_squarer(path, value, rows=1000, **options):
    """y is value ** 2, as the product of two weights, so that a mixture of two versions shows."""
    table, weights = tf.Variable(tf.fill([rows, 4], value)), tf.Variable(tf.fill([4, 1], value / 4))
    return save(path, lambda x: tf.gather(table, x) @ weights, [None], tf.int32, [table, weights], **options)
