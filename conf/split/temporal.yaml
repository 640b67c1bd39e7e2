# Test on the latest rows.
kind: temporal
