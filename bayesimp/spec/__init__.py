"""The typed specification of every option, for Python arguments, model files and flags.

Each option is one dataclass field. Its annotation gives the type that pydantic validates, the
description for error messages, and the flag, if it has one. Importing this package imports neither
pydantic nor NumPy, so `bayesimp --help` can build its flags from it.
"""
