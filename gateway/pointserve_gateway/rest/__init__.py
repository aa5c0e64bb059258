"""The REST transport: it converts between HTTP and the transport-independent `inference` package."""
