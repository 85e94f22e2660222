"""Other tools' files, read as plain tensors and settings."""
