name: kmeans_svdpp_paper
family: kmeans_svdpp
item_factors: independent
solver: adam
blend: 0.5
damping: 0
