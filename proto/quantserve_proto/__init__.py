"""The gRPC services and their generated stubs. `make proto` regenerates the stubs."""
