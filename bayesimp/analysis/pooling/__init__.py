"""Rubin's rules and multi-parameter tests for analyses of multiply imputed data."""
