"""Run candidates through a solver, a chunk at a time, and merge what the chunks leave behind."""
