"""Holds a call to the ranks that were assumed for the inputs that have none."""

from tfkiln.backends.tflite.vocabulary import indices, tfl, vector
from tfkiln.core import Builder, equal
from tfkiln.ir import Module, Signature, TensorType
from tfkiln.tf.passes.ranks import assumption_about


def enforce_assumed_ranks(module: Module, entry: Signature) -> None:
    """An input that is only reshaped is flattened first. For the others, a call with another rank fails."""
    function = module.functions[entry.function]
    b = Builder(function, before=function.body.first)
    for name, argument in zip(entry.inputs, map(b.wrap, function.arguments), strict=False):
        how = assumption_about(module, entry, name)
        if how == "checked":
            b.check(equal(tfl("rank", indices(), argument), argument.rank), "")
        elif how == "flat":
            users = list(argument.value.users)
            (flat,) = b.insert("tfl.reshape", [argument, vector(b, [-1])], [argument.type], binds=(str(argument.size),))
            for user in users:
                user.replace_operand(argument.value, flat.value)
            argument.value.type = TensorType(argument.dtype)
