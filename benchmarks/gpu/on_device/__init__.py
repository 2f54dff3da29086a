"""What runs beside the GPU. Of fractalmm it has only the runtime, the reference, and the helpers that pack.py names."""
