"""What one batch gave."""

from dataclasses import dataclass

# A gain as the product reported it: its lower end, its estimate and its upper end.
Interval = tuple[float, float, float]


@dataclass(frozen=True)
class Result:
    last: float
    mean: float
    # The batch was stopped at its limit, so the figures are lower bounds.
    cut: bool
    over_linux: Interval | None
    over_serial: Interval | None
