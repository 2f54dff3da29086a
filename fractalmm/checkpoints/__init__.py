"""Other libraries' safetensors checkpoints, turned into weight files."""
