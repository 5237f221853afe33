"""Simulation studies: amputation, baseline methods and performance measures."""
