"""One folder for each method. Methods never import each other."""
