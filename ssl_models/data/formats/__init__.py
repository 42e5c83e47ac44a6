"""From the bytes of a file to what it stores."""
