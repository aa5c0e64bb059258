"""Request handling that is independent of the transport."""
