"""Limits far above real use, so that a typing error cannot exhaust time or memory."""

MAX_FORMULA_LENGTH = 100_000  # characters in a formula
MAX_NESTING_DEPTH = 25  # of brackets, calls, signs and powers
MAX_DESIGN_COLUMNS = 2_000  # columns of a design, beside the intercept
MAX_TERM_PAIRS = 200_000  # pairs of terms multiplied while expanding one formula
MAX_EXPONENT = 100
MAX_DEGREE = 20  # of a polynomial, a spline or a crossing
MAX_DF = 200  # columns of one spline
