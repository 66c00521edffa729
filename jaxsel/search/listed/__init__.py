"""The comparison of listed models, which may differ in family, link and random terms."""
