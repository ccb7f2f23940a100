"""The parts of a compiled model that keep something of a sequence. A rank holds some heads of each."""
