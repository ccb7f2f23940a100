"""What every kernel is built from: the compiler's settings, vectors, register tiles and threads."""
