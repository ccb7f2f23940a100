"""Config files: their YAML, their keys, and the migration of older versions."""
