"""NeMo 1.x's legacy Megatron backbones."""
