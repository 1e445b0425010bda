"""Everything that reaches a host: scripts that `read` it or `change` it, and files for the `host`."""
