source: ml-32m
