"""Fit likelihoods that are sums over rows, such as generalised linear models, by Newton and quasi-Newton steps.

`solver.NewtonSolver` first tries a fast method: `plain_newton` on NumPy, or `quasi_newton` if compiled. The models
that do not converge there go to `damped_newton`, which also diagnoses aliasing, boundaries and separation.
"""
