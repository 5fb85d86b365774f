"""The short forms that dialects give their ops. Each form's reader and writer sit side by side."""

from tfkiln.ir.text.forms import standard, tensorflow
from tfkiln.ir.text.forms.base import Form, Use

__all__ = ["FORMS", "Form", "Use", "form_of"]

FORMS = standard.FORMS | tensorflow.FORMS


def form_of(name: str) -> Form | None:
    """The short form that reads an op. Some `tfl` and `arith` ops are read in a short form but written generically."""
    fallbacks = {"tfl": tensorflow.TflOneResult(), "arith": standard.Elementwise()}
    return FORMS.get(name) or fallbacks.get(name.partition(".")[0])
