"""Puts a trained model to use: it makes lists and predictions, and updates, saves and exports the model."""
