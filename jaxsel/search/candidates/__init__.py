"""The admissible models, which are counted and indexed before any is fitted."""
