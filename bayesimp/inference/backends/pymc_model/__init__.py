"""The joint model as a PyMC model, generated from its factors."""

# This import comes first, since it makes PyTensor importable in a read-only home directory.
import bayesimp.inference.backends.pytensor_directory  # noqa: F401
