"""Posterior sampling: the joint density, its MCMC kernels and the imputation of missing values."""
