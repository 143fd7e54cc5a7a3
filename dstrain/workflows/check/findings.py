"""The results of a check."""

from dataclasses import dataclass
from typing import Literal, Self


@dataclass(frozen=True)
class Finding:
    name: str
    verdict: Literal["pass", "FAIL", "n/a"]
    detail: str  # What was measured, or after a failure its cause and what to try.

    @classmethod
    def of(cls, name: str, measured: str, fault: str | None) -> Self:
        return cls(name, "FAIL", fault) if fault else cls(name, "pass", measured)


def within(error: float) -> str:
    if error == 0:
        return "exactly"
    return f"within {error:.1%}" if error >= 1e-3 else f"within {error:.0e}"


@dataclass(frozen=True)
class CheckResult:
    """The findings of `dstrain.check`. It is the same on every rank."""

    findings: list[Finding]
    notes: list[str]  # How what was checked differs from the real run.
    environment: dict[str, str]

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict == "FAIL"]

    @property
    def passed(self) -> bool:
        return not self.failures
