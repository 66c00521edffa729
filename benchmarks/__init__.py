"""Time jaxsel beside R or beside another checkout of jaxsel, and check that both give the same answer."""
