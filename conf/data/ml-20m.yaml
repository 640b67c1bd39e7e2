source: ml-20m
