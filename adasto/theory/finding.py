"""One line of an audit."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Finding:
    assumption: str
    flagged: bool
    value: float
    """The number that the evidence rests on, such as the largest curvature seen."""
    evidence: str

    def __str__(self) -> str:
        return (
            f"{'FLAGGED' if self.flagged else 'not refuted'}. {self.assumption}: {self.evidence}."
        )
