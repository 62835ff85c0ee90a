"""What `relight.check` returns."""

from dataclasses import dataclass
from typing import Literal

from relight.tools.report.text import printable


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Literal["error", "warning"]
    place: str
    cause: str
    fix: str

    def __str__(self) -> str:
        head = f"{self.severity} {self.code} at {printable(self.place)}"
        return f"{head}\n  cause: {printable(self.cause)}\n  fix: {self.fix}"


@dataclass(frozen=True, repr=False)
class Verdict:
    findings: list[Finding]
    compared: bool = True  # False if there was no plain run to compare with

    @property
    def ok(self) -> bool:
        """The comparison was made, and found no error. Warnings do not count."""
        return self.compared and all(each.severity != "error" for each in self.findings)

    def __repr__(self) -> str:
        if not self.findings:
            return "relight check: ok. The gradients are those of plain training."
        errors = sum(each.severity == "error" for each in self.findings)
        counts = f"{errors} error(s), {len(self.findings) - errors} warning(s)"
        verdict = "ok" if self.ok else "failed" if errors else "incomplete"
        return "\n".join([f"relight check: {verdict}, {counts}.", *map(str, self.findings)])
