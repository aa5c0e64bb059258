"""The served path: `Client`, the gateway, and each backend."""
