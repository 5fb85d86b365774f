"""The ops of tensorflow-text that its BERT, WordPiece, SentencePiece and whitespace tokenisers are made of."""

from tfkiln.tf.host_ops.tokenisers import normalising, sentencepiece, splitting, wordpiece

__all__ = ["normalising", "sentencepiece", "splitting", "wordpiece"]
