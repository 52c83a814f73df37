"""Attention kernels: arrays in, arrays out."""

from attnlab.attention.dense import Hardmax, Softmax
from attnlab.attention.hashed import Anna, ExactMatch
from attnlab.attention.kernel import Kernel
from attnlab.attention.linear import Linear, Taylor
from attnlab.attention.race import Race
from attnlab.attention.sizing import size_anna

__all__ = ["Anna", "ExactMatch", "Hardmax", "Kernel", "Linear", "Race", "Softmax", "Taylor", "size_anna"]
