# A ranker that weighs the candidates of several sources, for clicks, counts or ratings.
name: hybrid
family: hybrid
