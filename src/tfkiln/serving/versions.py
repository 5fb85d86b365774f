"""Which versions of each model are served. A version takes traffic only once it is whole, compiled and warm.

One thread loads, and publishes each change by replacing a dict. A request keeps the servable that it found.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from tfkiln.errors import Error
from tfkiln.serving.config import Config, ModelConfig
from tfkiln.serving.messages import Code, RequestError, message
from tfkiln.serving.servable import Servable, load_servable
from tfkiln.serving.warmup import warm_up

_log = logging.getLogger("tfkiln")

_Listing: TypeAlias = Mapping[Path, tuple[int, int]]
"""The size and the time of each file."""


def version_folders(base: Path) -> dict[int, Path]:
    numbered = (path for path in base.iterdir() if path.name.isascii() and path.name.isdecimal() and path.is_dir())
    return {int(path.name): path for path in numbered if int(path.name) < 2**63}


def _listing(path: Path) -> _Listing:
    files = [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]
    return {file: (file.stat().st_size, file.stat().st_mtime_ns) for file in files}


def _has_only_grown(old: _Listing, new: _Listing) -> bool:
    """As a folder does whose copying had only paused."""
    return old != new and all(file in new and (new[file] == was or new[file][0] > was[0]) for file, was in old.items())


@dataclass(frozen=True)
class _Attempt:
    listing: _Listing
    when: float
    error: str | None


class ServedModel:
    def __init__(self, model: ModelConfig, config: Config) -> None:
        self.model, self._config = model, config
        self.available: Mapping[int, Servable] = {}
        self._attempts: Mapping[int, _Attempt] = {}
        self._seen: Mapping[int, _Listing] | None = None
        self._loading: int | None = None

    def refresh(self) -> None:
        """Serve the versions that the policy asks for, passing over any that is broken or still being copied."""
        model = self.model
        folders = version_folders(model.path) if model.has_versions else {1: model.path}
        wanted = sorted((number for number in folders if not model.specific or number in model.specific), reverse=True)
        chosen, listings = dict[int, Servable](), {}
        for number in wanted:
            if len(chosen) == model.latest:
                break
            listings[number] = _listing(folders[number])
            if servable := self._load_if_due(number, folders[number], listings[number]) or self.available.get(number):
                chosen[number] = servable
                self.available = {**self.available, number: servable}
        self._seen = listings
        if chosen:
            for number in self.available.keys() - chosen.keys():
                _log.info(f"{model.name} version {number} is retired")
            self.available = chosen
        self._attempts = {at: each for at, each in self._attempts.items() if at in folders or at in self.available}

    def _load_if_due(self, number: int, path: Path, listing: _Listing) -> Servable | None:
        last = self._attempts.get(number)
        if number in self.available:
            is_due = last is not None and self.model.has_versions and _has_only_grown(last.listing, listing)
        elif last and last.error and last.listing == listing:
            is_due = time.monotonic() - last.when >= self._config.retry_seconds
        else:
            is_due = True
        is_still = self._seen is None or self._seen.get(number) == listing
        return self._load(number, path, listing) if is_due and is_still else None

    def _load(self, number: int, path: Path, listing: _Listing) -> Servable | None:
        name, start, self._loading = f"{self.model.name} version {number}", time.monotonic(), number
        servable, failure = None, None
        try:
            loaded = load_servable(self.model.name, number, path, self._config.loading)
            requests = warm_up(loaded, path, self._config.limits) if self._config.loading.warm_up else 0
            if _listing(path) != listing:
                raise Error("its files changed while it was being loaded.")
            servable = loaded
            _log.info(f"{name} is ready after {time.monotonic() - start:.1f} s and {requests} warm-up requests")
        except Exception as error:  # Whatever is wrong with this version, the others go on.
            failure = str(error) if isinstance(error, Error | OSError) else repr(error)
            _log.error(f"{name} cannot be loaded: {failure}")
        self._attempts, self._loading = {**self._attempts, number: _Attempt(listing, time.monotonic(), failure)}, None
        return servable

    def statuses(self) -> dict[int, dict[str, Any]]:
        """The fields of each version's `ModelVersionStatus`."""
        found: dict[int, dict[str, Any]] = {}
        for number, attempt in self._attempts.items():
            failure = {"error_code": Code.UNKNOWN.name, "error_message": attempt.error} if attempt.error else {}
            found[number] = {"state": "END", "status": failure}
        if (loading := self._loading) is not None:
            found[loading] = {"state": "LOADING", "status": {}}
        return found | {number: {"state": "AVAILABLE", "status": {}} for number in self.available}

    def labelled(self, label: str) -> int:
        if label not in self.model.labels:
            raise Error(f"Unrecognized servable version label: {label}")
        return self.model.labels[label]


class Registry:
    """All the models of one server."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.models: Mapping[str, ServedModel] = {}
        self._complaints: dict[str, str] = {}

    def refresh(self, models: Sequence[ModelConfig]) -> None:
        served = {model.name: self.models.get(model.name) or ServedModel(model, self._config) for model in models}
        self.models = served
        for model in models:
            if model.path != served[model.name].model.path:
                self._complain(model.name, "its base path has changed, which needs a restart")
                continue
            served[model.name].model = model
            try:
                served[model.name].refresh()
            except OSError as error:
                self._complain(model.name, f"cannot read {error.filename}: {error.strerror}")

    def _complain(self, name: str, text: str) -> None:
        if self._complaints.get(name) != text:
            self._complaints[name] = text
            _log.error(f"{name} stays as it is: {text}")

    @property
    def is_ready(self) -> bool:
        return all(model.available for model in self.models.values())

    def _model(self, name: str) -> ServedModel | None:
        if not name:
            raise Error("Missing ModelSpec")
        if name == "default" and self._config.default_name:
            name = self._config.default_name
        return self.models.get(name)

    def find(self, name: str, version: int | None, label: str | None) -> Servable:
        model = self._model(name)
        available = model.available if model else {}
        number = model.labelled(label) if model and label else version
        servable = available.get(max(available, default=0) if number is None else number)
        if servable is None:
            request = f"Latest({name})" if number is None else f"Specific({name}, {number})"
            raise RequestError(Code.NOT_FOUND, f"Servable not found for request: {request}")
        return servable

    def status(self, name: str, version: int | None, label: str | None) -> Any:
        """A `GetModelStatusResponse`."""
        model = self._model(name)
        statuses = model.statuses() if model else {}
        number = model.labelled(label) if model and label else version
        numbers = [each for each in sorted(statuses, reverse=True) if number in (None, each)]
        if not numbers:
            which = "any versions" if number is None else f"version {number}"
            raise RequestError(Code.NOT_FOUND, f"Could not find {which} of model {name}")
        listed = [{"version": each, **statuses[each]} for each in numbers]
        return message("GetModelStatusResponse")(model_version_status=listed)
