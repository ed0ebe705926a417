"""Confidence intervals of ratios, from Student's t on their logarithms."""

import math
import statistics
from dataclasses import dataclass

# Its 97.5% quantile, for two values, three, and so on.
T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13)
MOST_VALUES = len(T) + 1


@dataclass(frozen=True)
class Interval:
    middle: float
    # The ends are the middle times this, and over this.
    factor: float

    @staticmethod
    def of_ratios(ratios: list[float]) -> "Interval":
        logarithms = list(map(math.log, ratios))
        error = statistics.stdev(logarithms) / math.sqrt(len(ratios))
        return Interval(statistics.geometric_mean(ratios), math.exp(T[len(ratios) - 2] * error))

    @staticmethod
    def geometric_mean(parts: list["Interval"]) -> "Interval":
        """Of these very cases, whose errors are independent. It says nothing of others."""
        reach = math.hypot(*(math.log(part.factor) for part in parts)) / len(parts)
        return Interval(statistics.geometric_mean(part.middle for part in parts), math.exp(reach))

    def __str__(self) -> str:
        low, high = self.middle / self.factor, self.middle * self.factor
        return f"{self.middle:.2f} ({low:.2f} to {high:.2f})"
