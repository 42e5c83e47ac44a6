"""Videos as frame features: their extraction, their store, search and duplicates."""
