"""Settings: their declarations, YAML files and the command line. Nothing here imports torch."""
