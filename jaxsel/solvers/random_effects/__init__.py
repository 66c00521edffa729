"""The structure and block algebra of random effects, which the linear and generalised mixed solvers share."""
