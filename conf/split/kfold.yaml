# Cross-validate over random folds.
kind: kfold
