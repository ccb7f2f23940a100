"""The parts of the torch-level model, of which each holds one rank's share."""
