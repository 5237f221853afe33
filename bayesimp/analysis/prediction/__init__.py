"""Predictions and imputations for rows that were not in the fit."""
