source: ml-10m
