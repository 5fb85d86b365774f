"""Maps TensorFlow 1's ops on references to their equivalents on resource handles. Later stages know only those."""

from functools import cache
from typing import Any

from tfkiln.tf.vocabulary import op_def, schema

VARIABLES = ("VarHandleOp", "Variable", "VariableV2", "TemporaryVariable")
ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"
"""The `shared_name` with which TensorFlow asks for a resource that is not shared."""

_IRREGULAR = {
    "Assign": "AssignVariableOp",
    "AssignAdd": "AssignAddVariableOp",
    "AssignSub": "AssignSubVariableOp",
    "IsVariableInitialized": "VarIsInitializedOp",
    "DestroyTemporaryVariable": "ReadVariableOp",
}


@cache
def resource_twin(kind: str) -> str | None:
    """The op that does with a handle what `kind` does with a reference: to a variable, a table, a queue or a reader."""
    known = schema(kind)
    if kind in VARIABLES or not known or not any(argument.is_ref for argument in known.inputs + known.outputs):
        return None
    if kind.startswith("TensorArray"):
        return None  # The first version of these ops differs from the third in more than its handles.
    return next((twin for twin in (_IRREGULAR.get(kind, ""), f"Resource{kind}", f"{kind}V2") if op_def(twin)), None)


def twin_attributes(twin: str, attrs: dict[str, Any]) -> dict[str, Any]:
    declared = {attr.name for attr in op_def(twin).attr}  # type: ignore[union-attr]
    renamed = {"dtype": attrs["T"]} | attrs if "T" in attrs else attrs
    return {name: value for name, value in renamed.items() if name in declared or name == "device"}
