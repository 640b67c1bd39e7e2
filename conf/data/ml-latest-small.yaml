source: ml-latest-small
