"""Experiments, their claims, and the files that they leave."""

from attnlab.results.claims import Claim
from attnlab.results.cost import Cost, measure
from attnlab.results.experiment import Experiment, Run, Scale, Unfinished
from attnlab.results.figures import heat_map
from attnlab.results.fits import decay_rate
from attnlab.results.pages import report
from attnlab.results.runner import Result, reproduce
from attnlab.results.sweeps import grid, sweep

__all__ = [
    "Claim",
    "Cost",
    "Experiment",
    "Result",
    "Run",
    "Scale",
    "Unfinished",
    "decay_rate",
    "grid",
    "heat_map",
    "measure",
    "report",
    "reproduce",
    "sweep",
]
