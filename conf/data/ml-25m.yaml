source: ml-25m
