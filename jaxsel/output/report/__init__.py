"""One self-contained HTML page about an analysis."""
