"""What trains: each task's virtual tokens and the encoders that make them."""
