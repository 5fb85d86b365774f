"""The gradient rules. Importing them registers them."""

from tfkiln.autodiff.rules import arithmetic as arithmetic
from tfkiln.autodiff.rules import layout as layout
from tfkiln.autodiff.rules import linear as linear
from tfkiln.autodiff.rules import tensorflow as tensorflow
