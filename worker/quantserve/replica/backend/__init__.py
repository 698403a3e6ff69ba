"""From a request to the engine's token ids, and from its outputs to text, for the server and for `Engine`.

`prepare` makes a `Completion` of a request. Each of its n `Choice`s is one request to the engine, and reads that
request's outputs. `local` is the server's Backend over these, and `events` streams what the choices have read.

`completion`, `choice` and `mailbox` import nothing of the server's, so that `Engine.generate` runs without it.
"""
