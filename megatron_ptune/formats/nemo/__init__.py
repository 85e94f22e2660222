"""NeMo 1.x archives: legacy Megatron backbones, and prompts."""
