"""NumPy and JAX dispatch, derivatives, batched linear algebra, optimisers and executors."""
