"""Secondary analyses of a fit's completed data."""
