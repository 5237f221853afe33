"""MCMC transition kernels."""
