"""Many responses through the same strategies: simulation studies, and species or genes on one design.

A study has three steps. `simulator` generates batches of replicates, `study` applies the `strategies` to them, and
`performance` summarises their results.
"""
