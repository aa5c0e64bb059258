"""The gRPC transport: it converts between protobuf and the transport-independent `inference` package."""
