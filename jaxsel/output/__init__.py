"""Text, tables, plots, reports and exports."""
