"""Figures for reports and runs. They use no pyplot and change none of matplotlib's settings."""

from socrates_fast.plots.confusion import confusion_plot
from socrates_fast.plots.history import history_plot
from socrates_fast.plots.profiles import profile_plots
from socrates_fast.plots.report import reliability_plot, report_plots, risk_coverage_plot
from socrates_fast.plots.sheet import Section, sheet_plot

__all__ = [
    "Section",
    "confusion_plot",
    "history_plot",
    "profile_plots",
    "reliability_plot",
    "report_plots",
    "risk_coverage_plot",
    "sheet_plot",
]
