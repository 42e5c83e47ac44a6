"""The commands. Each also runs as `-m ssl_models.scripts.NAME`."""
