"""Groups the labelled points of a street into objects, each with a class, a score and a box."""
