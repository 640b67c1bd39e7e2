"""From files to indexed tensors: reading, ids, splits, downloads and generated data."""
