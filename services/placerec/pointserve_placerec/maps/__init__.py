"""The map service. It accesses the store and searches descriptors in the caller's process; the model does the rest."""
