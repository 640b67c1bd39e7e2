name: trending
family: popular
latest: 0.05
