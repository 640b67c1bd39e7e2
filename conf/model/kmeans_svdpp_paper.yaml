# kmeans_svdpp with its paper's choices. docs/kmeans-svdpp.md explains each one.
name: kmeans_svdpp_paper
family: kmeans_svdpp
item_factors: independent
solver: adam
blend: 0.5
damping: 0
