"""The arrays of a module that still lie in the files that it was imported from."""

from dataclasses import replace

import numpy as np

from tfkiln.formats.mapping import Copier, file_behind
from tfkiln.ir import Module


def check_files_unchanged(module: Module) -> None:
    """Raise if weights would now come from another version of the model than the one that was imported."""
    saved = [variable.load() for variable in module.variables.values() if variable.load]
    constants = [each for op in module.walk() for each in op.attrs.values() if isinstance(each, np.ndarray)]
    for file in set(map(file_behind, [*saved, *constants])):
        if file:
            file.check_unchanged()


def copy_weights(module: Module) -> None:
    """Afterwards, nothing that happens to the files can reach `module`."""
    copy = Copier()
    for name, variable in module.variables.items():
        if variable.load:
            module.variables[name] = variable.holding(copy(variable.load()))
    for op in module.walk():
        op.attrs.update({name: copy(each) for name, each in op.attrs.items() if isinstance(each, np.ndarray)})
    for key, signature in module.signatures.items():
        module.signatures[key] = replace(signature, defaults={name: copy(x) for name, x in signature.defaults.items()})
