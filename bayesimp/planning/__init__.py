"""The joint model as plain data: the order, family, terms and priors of each conditional."""
