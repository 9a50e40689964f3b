"""Users' data and models, turned into tensors."""
