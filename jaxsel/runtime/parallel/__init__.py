"""Run chunks of a job on threads or a cluster, and merge their results."""
