# Split as temporal does if the rows have times, and otherwise as random does.
kind: auto
