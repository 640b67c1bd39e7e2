kind: temporal
