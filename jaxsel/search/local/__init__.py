"""Components shared by the searches that move between neighbouring models."""
