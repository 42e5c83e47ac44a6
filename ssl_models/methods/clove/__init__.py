"""CLoVE: contextualized local visual embeddings (Silva, Pedrini and Ramírez Rivera, ICCV Workshops 2023)."""
