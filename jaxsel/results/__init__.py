"""What users get back: tables, averages and models, in their own names and units."""
