"""Restricted Boltzmann machines for ratings, with tags and trust."""
