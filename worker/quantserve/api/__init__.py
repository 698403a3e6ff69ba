"""The OpenAI routes and the gRPC service, over a Backend that is a local engine or a cluster's replicas."""
