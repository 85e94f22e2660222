"""Settings: the typed schema, reading it from YAML, and the checks between keys."""
