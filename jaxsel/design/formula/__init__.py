"""R's formula language: text to a syntax tree, the tree to terms, and variables to values."""
