"""Transformers with weights set by hand, and the builder that sets them."""

from attnlab.constructions.affine import Affine
from attnlab.constructions.builder import Builder
from attnlab.constructions.counting import ExactWeights, exact_symmetric, parity, symmetric, threshold_degree
from attnlab.constructions.extremes import minmax, minmax_thresholds
from attnlab.constructions.hopping import khop
from attnlab.constructions.partners import match2
from attnlab.constructions.two_layer import two_layer_parity

__all__ = [
    "Affine",
    "Builder",
    "ExactWeights",
    "exact_symmetric",
    "khop",
    "match2",
    "minmax",
    "minmax_thresholds",
    "parity",
    "symmetric",
    "threshold_degree",
    "two_layer_parity",
]
