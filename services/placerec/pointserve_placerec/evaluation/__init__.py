"""Place recognition metrics, on sequences that are split into a map and held-out queries."""
