"""`ptune sweep`: several runs on one backbone, of which the worse half is dropped in turn."""
