"""Collaborative filtering by nearest neighbours, with or without filling and clusters."""
