"""Frame features on disk: our store, and HDF5 files."""
