"""Cross-validation as a criterion."""
