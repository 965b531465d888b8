"""gRPC between the services: channels, servers and credentials."""
