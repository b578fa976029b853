"""This module holds what validation has to say about a document."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from nirflow.storage.options import spell

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    code: str
    """Codes are stable, and docs/validation.md lists them."""
    path: str
    """This says where in the document it is."""
    message: str
    """This says what was found against what was expected, for the first of `count` occurrences."""
    remedy: str
    count: int = 1

    def spelled(self) -> "Finding":
        """Return it with options named as the caller's interface does."""
        return replace(self, message=spell(self.message), remedy=spell(self.remedy))

    def __str__(self) -> str:
        more = f" ({self.count:,} in all)" if self.count > 1 else ""
        return f"{self.severity} {self.code} at {self.path or '/'}: {self.message}{more}. {self.remedy}"


def merge_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Merge the findings of an array's blocks, given in order, into one for each code and path."""
    first: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        key = finding.code, finding.path
        earlier = first.get(key)
        first[key] = replace(earlier, count=earlier.count + finding.count) if earlier else finding
    return list(first.values())
