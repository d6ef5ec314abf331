"""A Flower app whose training adds known updates to a large matrix."""
