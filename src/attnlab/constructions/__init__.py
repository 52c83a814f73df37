"""Transformers with weights set by hand, and the builder that sets them."""

from attnlab.constructions.affine import Affine
from attnlab.constructions.builder import Builder
from attnlab.constructions.hopping import khop

__all__ = ["Affine", "Builder", "khop"]
