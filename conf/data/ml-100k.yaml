source: ml-100k
