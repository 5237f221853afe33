"""The posterior of one factor on completed data, for a batch of data sets at once."""
