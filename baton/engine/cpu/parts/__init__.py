"""The parts of a description as the CPU computes them. Each packs its weights, and writes its phases."""
