"""Experiments, their claims, and the files that they leave."""

from attnlab.results.claims import Claim
from attnlab.results.cost import Cost, measure
from attnlab.results.experiment import Experiment, Run, Scale
from attnlab.results.figures import heat_map
from attnlab.results.runner import Result, reproduce

__all__ = ["Claim", "Cost", "Experiment", "Result", "Run", "Scale", "heat_map", "measure", "reproduce"]
