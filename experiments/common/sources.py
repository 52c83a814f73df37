"""Sources of bounds that several experiments share."""

EXACT = "the construction is exact"
ANY_ERROR = "one wrong answer shows that the weakened model is not exact"
ROUNDING = "exact in real numbers; the allowance for rounding is chosen here"
SOLVING = "chosen here, as solving the task"
NEAR_CHANCE = "chosen here, as near the chance level of 0.5"
BEYOND_ROUNDING = "chosen here, as far more than rounding explains"
