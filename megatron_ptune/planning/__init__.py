"""Config in, frozen specs out. Nothing here needs torch."""
