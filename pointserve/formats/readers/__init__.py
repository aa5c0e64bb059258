"""One reader module per input format, and the parsing helpers that they share."""
