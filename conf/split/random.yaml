# Test on random user-item pairs.
kind: random
