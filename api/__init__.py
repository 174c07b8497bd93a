"""HTTP protocols, the command line and the benchmark."""
