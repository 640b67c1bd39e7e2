"""Collaborative filtering by nearest neighbours, which may first fill unrated cells and cluster the rows."""
