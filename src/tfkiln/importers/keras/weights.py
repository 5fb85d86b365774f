"""Hands each layer its arrays. Neither layout goes by the names of weights, so this walks the layers as Keras does."""

import re
from collections import Counter, deque
from collections.abc import Iterator
from itertools import count, takewhile

from tfkiln.errors import InvalidError
from tfkiln.formats.hdf5 import Dataset, Hdf5File
from tfkiln.importers.keras.architecture import Layer
from tfkiln.importers.keras.definitions import Weight, weights_of
from tfkiln.importers.keras.files import Saved

_Slot = tuple[Layer, Weight | None]
"""None stands for all the weights of a layer that does not declare them."""
_Identity = tuple[tuple[str, str], ...]

_TELLING_NAMES = ("kernel", "recurrent_kernel", "bias", "gamma", "beta", "moving_mean", "moving_variance")
_ATTENTION_PARTS = {"attention_output": "output"}


def attach_weights(model: Layer, saved: Saved) -> None:
    file = saved.weights
    for layer in model.family():
        layer.is_from_theano = file.groups[""].get("backend") == "theano"
    root = "model_weights" if "model_weights" in file.groups else ""
    if any(name.startswith("layer_names") for name in file.groups[root]):
        _ByOrder(file).attach(model, root)
    else:
        _ByPath(saved).attach(model, "")


def _identity(layer: Layer) -> _Identity:
    """Keras often fails to mark a layer that several models share. Then only this, and its absence, give it away."""
    return tuple((member.class_name, member.name) for member in layer.family())


def _mismatch(layer: Layer, what: str) -> InvalidError:
    return InvalidError(
        f"the weights do not fit the layers: {layer.name} {what}. Use the weights that were saved with this model."
    )


class _ByOrder:
    """The `.h5` layout: a group for each of the model's own layers lists its trainable weights, then the others."""

    def __init__(self, file: Hdf5File) -> None:
        self.file = file

    def attach(self, model: Layer, root: str) -> None:
        stored = {name: self._arrays(_joined(root, name)) for name in self._listed(root, "layer_names")}
        stored = {name: arrays for name, arrays in stored.items() if arrays}
        layers = {layer.name: layer for layer in model.children}
        if not stored.keys() <= layers.keys():  # The architecture was saved in another run, under other names.
            names = [name for name, layer in layers.items() if any(weight for _, weight in self._slots(layer))]
            if len(names) != len(stored):
                raise _mismatch(model, f"has {len(names)} layers with weights, and the file has {len(stored)}")
            stored = dict(zip(names, stored.values(), strict=True))
        for name, layer in layers.items():
            self._deal(layer, deque(stored.get(name, ())))

    def _listed(self, group: str, attribute: str) -> list[str]:
        """A long list is split over numbered attributes."""
        attributes = self.file.groups[group]
        names = [attribute] if attribute in attributes else (f"{attribute}{index}" for index in count())
        return [item for name in takewhile(attributes.__contains__, names) for item in attributes[name]]

    def _arrays(self, group: str) -> list[tuple[str, Dataset]]:
        return [(name, self.file.datasets[_joined(group, name)]) for name in self._listed(group, "weight_names")]

    def _slots(self, top: Layer) -> list[_Slot]:
        trainable: list[_Slot] = []
        others: list[_Slot] = []
        frozen = {member for layer in top.family() if not layer.trainable for member in layer.family()}
        for layer in top.family():
            weights = weights_of(layer)
            for weight in [None, None] if weights is None else [w for w in weights if not w.is_alias]:
                is_trainable = (layer, None) not in trainable if weight is None else weight.trainable
                (trainable if is_trainable and layer not in frozen else others).append((layer, weight))
        return trainable + others

    def _deal(self, top: Layer, arrays: deque[tuple[str, Dataset]]) -> None:
        slots = self._slots(top)
        if sum(weight is not None for _, weight in slots) > len(arrays):  # Some layer is shared, and is stored once.
            firsts = {_identity(layer): layer for layer in reversed(top.family())}
            for layer in top.family():
                layer.weights = firsts[_identity(layer)].weights
            slots = [(layer, weight) for layer, weight in slots if firsts[_identity(layer)] is layer]
        undeclared = {layer for layer, weight in slots if weight is None}
        needed = sum(weight is not None for _, weight in slots)
        is_alone = len(undeclared) == 1 and not needed
        for layer, weight in slots:
            if weight is None:
                while len(arrays) > needed and (is_alone or _belongs(arrays[0][0], layer)):
                    name, array = arrays.popleft()
                    layer.weights[name.removesuffix(":0").rpartition(f"{layer.name}/")[2]] = array
                continue
            if not arrays:
                raise _mismatch(layer, f"has no {weight.name} in the file")
            name, layer.weights[weight.name] = arrays.popleft()
            needed -= 1
            found, wanted = (re.sub(r".*/|(_\d+)?(:0)?$", "", text) for text in (name, weight.name))
            if found != wanted and found in _TELLING_NAMES and wanted in _TELLING_NAMES:
                raise _mismatch(layer, f"needs its {weight.name} where the file has {name}")
        if arrays:
            raise _mismatch(top, f"has no use for {arrays[0][0]}")


def _belongs(weight_name: str, layer: Layer) -> bool:
    return re.search(rf"(^|/){re.escape(layer.name)}(_\d+)?/", weight_name) is not None


class _ByPath:
    """The `.keras` layout: groups nest as the Python objects do, and those in a list are named after their classes."""

    def __init__(self, saved: Saved) -> None:
        self.saved, self.visited = saved, set[Layer]()
        self.firsts: dict[_Identity, Layer] = {}
        self.groups = {_plain(path).removesuffix("/vars") for path in saved.weights.groups}
        self.owned: dict[str, dict[str, Dataset]] = {}
        for path, dataset in saved.weights.datasets.items():
            owner, _, key = _plain(path).rpartition("/vars/")
            self.owned.setdefault(owner, {})[key] = dataset

    def attach(self, layer: Layer, path: str) -> None:
        self.visited.add(layer)
        self.firsts.setdefault(_identity(layer), layer)
        weights = weights_of(layer)
        if weights is None:
            layer.weights = dict(self._all_under(path))
            layer.vocabulary = self.saved.asset(f"{path}/vocabulary.txt")
            return
        self._attach_own(layer, weights, path)
        for attribute, held in layer.sublayers.items():
            if isinstance(held, list):
                self._attach_each(held, _joined(path, attribute))
            elif held not in self.visited:
                self.attach(held, _joined(path, attribute))

    def _attach_own(self, layer: Layer, weights: list[Weight], path: str) -> None:
        """A weight named "query/kernel" is kept by a sublayer that the architecture does not list."""
        groups: dict[str, list[Weight]] = {path: []}
        for weight in weights:
            part = weight.name.rpartition("/")[0]
            groups.setdefault(f"{path}/{_ATTENTION_PARTS.get(part, part)}_dense" if part else path, []).append(weight)
        for group, members in groups.items():
            stored = self.owned.get(group, {})
            if path and stored.keys() != {str(index) for index in range(len(members))}:
                raise _mismatch(layer, f"needs {len(members)} arrays, and the file has {len(stored)}")
            layer.weights |= {w.name: stored[str(index)] for index, w in enumerate(members) if not w.is_alias}

    def _attach_each(self, layers: list[Layer], path: str) -> None:
        """A layer that was stored earlier is left out. It still takes a number in Keras 3, and does not in Keras 2."""

        def group(stem: str, number: int) -> str:
            return f"{path}/{stem}_{number}" if number else f"{path}/{stem}"

        stems = {layer: _snake_case(layer.class_name) for layer in layers if not layer.kind.startswith("ops.")}
        counts, left = Counter[str](), Counter(stem for layer, stem in stems.items() if layer not in self.visited)
        is_keras_3 = self.saved.version[0] == 3
        for layer, stem in stems.items():
            if layer not in self.visited:
                left[stem] -= 1
                first = self.firsts.get(_identity(layer))
                if not first or group(stem, counts[stem] + (0 if is_keras_3 else left[stem])) in self.groups:
                    self.attach(layer, group(stem, counts[stem]))
                    counts[stem] += 1
                    continue
                for member, twin in zip(layer.family(), first.family(), strict=True):
                    member.weights, member.vocabulary = twin.weights, twin.vocabulary
            if is_keras_3:
                counts[stem] += 1

    def _all_under(self, path: str) -> Iterator[tuple[str, Dataset]]:
        for owner in sorted(owner for owner in self.owned if f"{owner}/".startswith(f"{path}/")):
            for key in sorted(self.owned[owner], key=lambda key: (len(key), key)):
                yield _joined(owner.removeprefix(path), key), self.owned[owner][key]


def _plain(path: str) -> str:
    """Without what differs between versions of Keras: backslashes on Windows, and the names of private attributes."""
    path = path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")
    return re.sub(r"/_(\w+_dense)\b", r"/\1", path.replace("_pipeline_layers", "layers"))


def _joined(*parts: str) -> str:
    return "/".join(name for part in parts for name in part.split("/") if name)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\W", "", name)).lower()
