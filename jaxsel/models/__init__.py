"""One module for each model class, with the protocol that they implement and the registry that finds them."""
