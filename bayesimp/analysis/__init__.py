"""Summaries and imputations from the draws."""
