"""Reports: what is in int8, and how close and how fast the result is."""

from qfx.report.comparison import Comparison, compare
from qfx.report.inspection import Inspection, Layer, inspect
from qfx.report.measures import Score, Verdict

__all__ = ["Comparison", "Inspection", "Layer", "Score", "Verdict", "compare", "inspect"]
