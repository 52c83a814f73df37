"""Fixed universal transformers (arXiv 2605.31423): one machine runs any target that its embedding encodes."""

from attnlab.universal.encoding import Encoder, Report, encode
from attnlab.universal.machines import random, sparse, width

__all__ = ["Encoder", "Report", "encode", "random", "sparse", "width"]
