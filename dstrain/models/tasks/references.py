"""The reference model's cached log-probabilities, which replace the model during training."""

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from dstrain.core.files import flush_to_disk
from dstrain.core.logs.messages import notice, say
from dstrain.data.examples import Item, unpacked

_SECONDS_BETWEEN_WRITES = 60


class References:
    """Log-probabilities keyed by an example's tokens, so they hold for any order or data set."""

    def __init__(self) -> None:
        self._keys = np.zeros(0, np.int64)  # [examples], sorted
        self._values = np.zeros((0, 2))  # [examples, sequences], such as chosen and rejected

    def of(self, pairs: Sequence[Item]) -> NDArray[np.float64]:
        keys = np.array([_key(pair) for pair in pairs], np.int64)
        assert all(map(self._has, keys)), "a pair was not in the reference pass"
        return self._values[np.searchsorted(self._keys, keys)]

    def complete(
        self,
        groups: Iterable[Sequence[Item]],
        score: Callable[[Sequence[Item]], Sequence[Sequence[float]]],
        keep: Callable[[], None] = lambda: None,
    ) -> None:
        """Score the pairs that are not known yet, and call `keep` periodically to save them."""
        new: dict[int, Sequence[float]] = {}
        count, written = 0, time.monotonic()
        for group in groups:
            keyed = {_key(one): one for one in unpacked(group)}
            unknown = {key: keyed[key] for key in keyed if not (key in new or self._has(key))}
            if not unknown:
                continue
            if not count:
                kind = "pairs" if len(next(iter(unknown.values())).sequences) == 2 else "replies"
                say(f"Reference  scoring the {kind} that this run needs, once")
            new.update(zip(unknown, score(list(unknown.values())), strict=True))
            count += len(unknown)
            if time.monotonic() - written > _SECONDS_BETWEEN_WRITES:
                self._add(list(new), list(new.values()))
                keep()
                say(f"Reference  {count:,} {kind} so far")
                new, written = {}, time.monotonic()
        if count:
            self._add(list(new), list(new.values()))
            keep()

    def write(self, path: Path, origin: str) -> None:
        """Save the scores, so that a run killed before its first checkpoint need not redo them."""
        draft = path.with_name(f".{path.name}.partial")
        with contextlib.suppress(OSError, SafetensorError):  # A checkpoint will hold them too.
            draft.unlink(missing_ok=True)
            save_file(self.state_dict(), draft, {"origin": origin, "xxh3_64": self._checksum()})
            flush_to_disk(draft)
            draft.replace(path)

    def read(self, path: Path, origin: str) -> None:
        """Load what `write` saved, if the file is intact and has this origin."""
        stored = References()
        try:
            with safe_open(path, "np") as file:
                metadata = file.metadata() or {}
                stored._keys, stored._values = map(file.get_tensor, ("keys", "values"))
        except FileNotFoundError:
            return
        except (OSError, SafetensorError, TypeError):
            metadata = {}
        if metadata.get("xxh3_64") != stored._checksum():
            if metadata.keys() != {"origin"}:  # The first release wrote no checksum.
                notice(f"{path} is damaged, so pairs that no checkpoint holds are scored again")
        elif metadata.get("origin") == origin:
            self._add(stored._keys, stored._values)

    def state_dict(self) -> dict[str, Any]:
        return {"keys": torch.from_numpy(self._keys), "values": torch.from_numpy(self._values)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._add(state["keys"].numpy(), state["values"].numpy())

    def __len__(self) -> int:
        return len(self._keys)

    def _checksum(self) -> str:
        layout = str([(array.dtype.name, array.shape) for array in (self._keys, self._values)])
        content = layout.encode() + self._keys.tobytes() + self._values.tobytes()
        return xxhash.xxh3_64_hexdigest(content)

    def _has(self, key: int) -> bool:
        index = np.searchsorted(self._keys, key)
        return bool(index < len(self._keys) and self._keys[index] == key)

    def _add(self, keys: Any, values: Any) -> None:
        """Add the new keys. One that is already known keeps its value."""
        if not len(keys):
            return
        values = np.reshape(values, (len(keys), -1))
        joined = np.append(self._keys, np.array(keys, np.int64))
        self._keys, first = np.unique(joined, return_index=True)
        self._values = np.vstack([self._values.reshape(-1, values.shape[1]), values])[first]


def _key(pair: Item) -> int:
    content = b"|".join(np.asarray(array, np.int32).tobytes() for array in pair.to_arrays())
    return xxhash.xxh3_64_intdigest(content) - 2**63
