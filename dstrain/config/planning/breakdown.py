"""A memory estimate says what a rank holds in each phase of a run."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

PARTS = (
    *("weights", "gradients", "optimizer", "activations", "logits", "buckets"),
    *("files", "allocator", "runtime"),
)
MARGIN = {"cpu": 0.08, "cuda": 0.1}  # left free, for what an estimate may miss
Usage = Mapping[str, int]  # bytes, by part


@dataclass(frozen=True)
class Pool:
    """A pool is the memory of one device, or a rank's share of the host beside a GPU."""

    phases: Mapping[str, Usage]
    limit: int | None
    mapped: int = 0  # bytes of memory-mapped files during loading, which the OS can evict
    ranks: int = 1  # those of a machine, if the pool is a rank's share of the host

    @property
    def of_machine(self) -> "Pool":
        """Return the pool of all the ranks that share this memory."""
        phases = {
            phase: {part: count * self.ranks for part, count in usage.items()}
            for phase, usage in self.phases.items()
        }
        return Pool(phases, self.limit and self.limit * self.ranks, self.mapped * self.ranks)

    @property
    def fullest_phase(self) -> str:
        return max(self.phases, key=self.total)

    @property
    def peak(self) -> int:
        return self.total(self.fullest_phase)

    def peak_without(self, parts: Collection[str]) -> int:
        usages = self.phases.values()
        return max(sum(one[part] for part in one.keys() - set(parts)) for one in usages)

    def total(self, phase: str) -> int:
        return sum(self.phases[phase].values())

    @property
    def fullness(self) -> float:
        needs = (self.total(phase) - self.mapped * (phase == "loading") for phase in self.phases)
        return max(needs) / self.limit if self.limit else 0.0

    def fits(self, margin: float) -> bool:
        return self.fullness * (1 + margin) <= 1

    def as_json(self) -> dict[str, Any]:
        return {"peak_bytes": self.peak, "limit_bytes": self.limit, "phases": self.phases}

    def __str__(self) -> str:
        return f"{size(self.peak)} of {size(self.limit)}" if self.limit else size(self.peak)


@dataclass(frozen=True)
class Memory:
    device: Pool
    host: Pool | None  # None if the device is the CPU
    model_states: int  # weights, gradients and optimizer state, wherever a rank keeps them
    checkpoint_bytes: int  # of one checkpoint, summed over the ranks
    other_disk_bytes: int  # written once: the frozen weights and the export
    rough_because: str | None

    @property
    def fullness(self) -> float:
        """Return the share of its limit that the device or the host uses, whichever is larger."""
        return max(pool.fullness for pool in (self.device, self.host) if pool)

    def fits(self, margin: float = 0.0) -> bool:
        return self.fullness * (1 + margin) <= 1

    @property
    def caveats(self) -> list[str]:
        rough = f"rough, since {self.rough_because}" if self.rough_because else None
        return list(filter(None, [rough, "unverified on a GPU" if self.host else None]))

    def as_json(self) -> dict[str, Any]:
        return self.device.as_json() | {
            "fits": self.fits(),
            "host": self.host and self.host.as_json(),
            "host_per_machine": self.host and self.host.of_machine.as_json(),
            "model_state_bytes": self.model_states,
            "checkpoint_bytes": self.checkpoint_bytes,
            "caveats": self.caveats,
        }

    def __str__(self) -> str:
        host = f", and {self.host.of_machine} of host memory a machine" if self.host else ""
        caveats = f" ({'; '.join(self.caveats)})" if self.caveats else ""
        return f"about {self.device} a rank{host}{caveats}"


def size(count: float) -> str:
    for unit, power in (("TiB", 40), ("GiB", 30)):
        if count >= 2**power:
            return f"{count / 2**power:.{2 if count < 10 * 2**power else 1}f} {unit}"
    return f"{count / 2**20:.0f} MiB"
