"""HTTP: reading requests, calling the service, and shaping its answers."""
