"""Trains a model's stages under Lightning, with validation, checkpoints and TensorBoard."""
