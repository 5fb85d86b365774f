"""Images. Pillow decompresses them, and their pixels are then made as TensorFlow makes them."""

from tfkiln.tf.host_ops.images import ops as ops
