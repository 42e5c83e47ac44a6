"""From video files to a feature store."""
