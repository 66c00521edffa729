"""Branch and bound, which finds the best models and proves them optimal without fitting most of the others."""
