"""Markov chains over the models, which estimate the weights of a space too large to enumerate."""
