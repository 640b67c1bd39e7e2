"""SVD++, with a Gibbs sampler (the default) and the paper's gradient descent as its solvers."""
