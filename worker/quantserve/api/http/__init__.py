"""OpenAI's HTTP API: its JSON in, the proto's messages to the Backend, and its JSON out."""
