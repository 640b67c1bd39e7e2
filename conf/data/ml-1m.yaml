source: ml-1m
