"""More made-up inputs, for what the first ones miss: rows of a model's tables, and arms of its branches."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tfkiln.errors import InvalidError
from tfkiln.ir import Array, Module, Op, Role, TensorType
from tfkiln.reports.probe import Probe, rows_of
from tfkiln.reports.samples import FLOATS, Feed, Floats, worth_of

_SECONDS, _MOST_CALLS = 3.0, 200
"""What the sweep of the tables may take."""
_LARGEST_BATCH = 1 << 14
_MOST_COLUMNS = 64


@dataclass
class _Ids:
    """An input, or one column of it, and the values that it has yet to take."""

    name: str
    column: int | None
    waiting: Array

    def fill(self, feed: Feed) -> None:
        place = feed[self.name] if self.column is None else feed[self.name][..., self.column]
        taken, self.waiting = self.waiting[: place.size], self.waiting[place.size :]
        place.flat[: len(taken)] = taken


class Coverage:
    """For one signature. `exported` has the export's tables, and `words` are fed to string inputs."""

    def __init__(
        self,
        probe: Probe,
        key: str,
        types: Mapping[str, TensorType],
        exported: Sequence[Array],
        words: Array,
        seed: int,
    ) -> None:
        self._probe, self._key, self._types, self._exported, self._words = probe, key, types, exported, words
        self._generator = np.random.default_rng(seed)
        self._read: dict[Op, Array] = {}

    def call(self, feed: Feed) -> dict[str, Array]:
        """A call that will be compared, so that what it reaches counts."""
        results = self._probe.call(self._key, feed)
        for op, indices in self._indices().items():
            self._read.setdefault(op, np.zeros(rows_of(op), bool))[indices.clip(0, rows_of(op) - 1)] = True
        return results

    def more_feeds(self, first: Feed) -> list[Feed]:
        return [*self._for_branches(first), *self._for_tables(first)]

    def gaps(self) -> Iterator[str]:
        for op, read in self._read.items():
            if not read.all():
                yield f"the inputs reached {read.sum()} of the {len(read)} rows of {op.location}"
        for op, ways in self._probe.choices.items():
            if op.role is Role.BRANCH and len(ways) == 1 and op.location.kind.endswith(("If", "IfRegion", "Merge")):
                yield f"the inputs reached only one arm of {op.location}"

    def _indices(self) -> dict[Op, Array]:
        return {op: np.concatenate(seen, axis=None) for op, seen in self._probe.lookups.items() if seen}

    def _ways(self) -> dict[Op, set[bool]]:
        return {op: set(ways) for op, ways in self._probe.choices.items()}

    def _for_branches(self, first: Feed) -> Iterator[Feed]:
        for floats in FLOATS:
            before = self._ways()
            if all(len(ways) != 1 for ways in before.values()):
                return
            feed = {name: self._redrawn(x, floats) for name, x in first.items()}
            if self._is_worth_comparing(feed) and self._ways() != before:
                yield feed
            else:
                self._forget_ways_since(before)

    def _forget_ways_since(self, before: Mapping[Op, set[bool]]) -> None:
        for op, ways in self._probe.choices.items():
            ways &= before[op]

    def _redrawn(self, x: Array, floats: Floats) -> Array:
        if x.dtype.kind == "O":
            return x
        return np.asarray(~x if x.dtype.kind == "b" else floats(self._generator, list(x.shape))).astype(x.dtype)

    def _is_worth_comparing(self, feed: Feed) -> bool:
        try:
            return worth_of(self._probe.call(self._key, feed)) >= 0.5
        except InvalidError:
            return False

    def _for_tables(self, first: Feed) -> Iterator[Feed]:
        """Batches double while they are quick, until each id has been fed or the time is up."""
        before = self._ways()
        sweeps = [ids for name in first for ids in self._ids_in(first, name)]
        self._forget_ways_since(before)
        deadline, repeats, may_grow = time.monotonic() + _SECONDS, 1, True
        for _ in range(_MOST_CALLS):
            if not any(ids.waiting.size for ids in sweeps) or (started := time.monotonic()) > deadline:
                return
            feed, waiting = self._repeated(first, repeats), [ids.waiting for ids in sweeps]
            for ids in sweeps:
                ids.fill(feed)
            try:
                self.call(feed)
            except InvalidError:
                if repeats == 1:
                    return
                for ids, unfed in zip(sweeps, waiting, strict=True):
                    ids.waiting = unfed
                repeats, may_grow = 1, False
                continue
            yield feed
            if may_grow and repeats < _LARGEST_BATCH and time.monotonic() - started < _SECONDS / 8:
                repeats *= 2

    def _repeated(self, feed: Feed, repeats: int) -> Feed:
        is_batched = {
            name: bool(type.dims) and not isinstance(type.shape[0], int) for name, type in self._types.items()
        }
        return {name: x.repeat(repeats, 0) if is_batched[name] else x.copy() for name, x in feed.items()}

    def _ids_in(self, feed: Feed, name: str) -> list[_Ids]:
        """An input holds ids if adding 1 to it adds 1 to a table's indices. Its columns may serve different tables."""
        x = feed[name]
        if x.dtype.kind == "O":
            return [_Ids(name, None, self._generator.permutation(self._words))]
        if not self._probe.tables or x.dtype.kind not in "iuf" or not x.size:
            return []
        base = self._indices_for(feed | {name: np.zeros_like(x)})
        offsets = self._offsets(base, feed | {name: np.ones_like(x)})
        columns = self._types[name].shape[-1] if x.ndim else 1
        if len(offsets) < 2 or not isinstance(columns, int) or not 1 < columns <= _MOST_COLUMNS:
            return [_Ids(name, None, self._in_order(offsets, x))] if offsets else []
        marked = (np.broadcast_to(row, x.shape).astype(x.dtype) for row in np.eye(columns))
        by_column = [self._offsets(base, feed | {name: ones}) for ones in marked]
        return [_Ids(name, column, self._in_order(found, x)) for column, found in enumerate(by_column) if found]

    def _indices_for(self, feed: Feed) -> dict[Op, Array]:
        return self._indices() if self._is_accepted(feed) else {}

    def _is_accepted(self, feed: Feed) -> bool:
        try:
            self._probe.call(self._key, feed)
        except InvalidError:
            return False
        return True

    def _offsets(self, base: Mapping[Op, Array], feed: Feed) -> dict[Op, int]:
        """The lookups whose indices are one more than in `base`, each with the highest row that an id of 0 reads."""
        found = {}
        for op, indices in self._indices_for(feed).items():
            if op in base and base[op].shape == indices.shape:
                steps = indices - base[op]
                if steps.any() and np.isin(steps, (0, 1)).all():
                    found[op] = int(base[op][steps == 1].max())
        return found

    def _in_order(self, offsets: Mapping[Op, int], x: Array) -> Array:
        """Every valid id. Those whose rows look most different in the export come first, in case time runs out."""
        count = min(rows_of(op) - offset for op, offset in offsets.items())
        count = min(count, int(np.iinfo(x.dtype).max) + 1 if x.dtype.kind in "iu" else 2 ** np.finfo(x.dtype).nmant)
        suspicion = np.zeros(count)
        for op, offset in offsets.items():
            if (table := self._probe.tables[op]) is not None:
                suspicion += _row_differences(table, self._exported)[offset : offset + count]
        ids = self._generator.permutation(count)
        return ids[np.argsort(-suspicion[ids], kind="stable")]


def _row_differences(table: Array, candidates: Sequence[Array]) -> Array:
    """From the candidate of the same shape that is most like `table`."""
    alike = (np.abs(other - table).reshape(len(table), -1) for other in candidates if other.shape == table.shape)
    differences = [np.nan_to_num(each.max(1, initial=0)) for each in alike]
    return min(differences, key=np.sum, default=np.zeros(len(table)))


def vocabulary_of(module: Module) -> Array:
    """The strings in a model's constants and the lines of its assets, which its tables are filled from."""
    constants = (op.attrs.get("value") for op in module.walk() if op.role is Role.CONSTANT)
    lists = [x for x in constants if isinstance(x, np.ndarray) and x.dtype == object and x.size > 1]
    words = {word for x in lists for word in x.flat if isinstance(word, bytes)}
    words.update(line for path in module.assets if path.is_file() for line in path.read_bytes().splitlines())
    return np.array(sorted(words), object)
