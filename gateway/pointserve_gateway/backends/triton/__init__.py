"""The Triton backend: the gateway's client, the message codec, and the server launcher."""
