# Error by epoch, with and without the tagged flags in the condition.
name: rbm_condition
epochs: null  # null is each version's own
models: [r_crbm, r_crbm_c]
versions: [paper, ours]
paper: {}
ours: {}
