"""The engine in a process of its own. Under one interpreter lock, a GPU would wait while the server writes events."""
