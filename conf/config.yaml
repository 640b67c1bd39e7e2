defaults:
  - _self_
  - optional defaults: run    # these two come from the Settings classes
  - optional defaults/model@model: ${model}
  - model: svdpp        # any file in conf/model; change its settings with model.NAME=VALUE
  - exposure: auto      # what orders a rating model's lists: auto is hybrid; or any other click model, or none
  - split: auto         # by time if the rows have times; or random, temporal, user_temporal, last, kfold, none
  - data: demo          # or a MovieLens preset, which splits at random; data.path=FILE takes its place
  - experiment: null    # a paper's study, in place of one run

data:
  path: null            # user, item[, rating][, time][, event]: a file, or a folder or glob of shards
  test_path: null       # test on this file, and train on all of data.path
  tags_path: null       # user, item, tag[, time]
  genome_path: null     # item, tag, relevance
  trust_path: null      # user, trusted[, weight][, time]
  items_path: null      # item[, title][, attributes...]
  users_path: null      # user, attributes...
  item_attributes: null # the columns to use, as in [genres,year]; null is all
  user_attributes: null
  item_types: {}        # as in {dept: category}; or number, date, list or text. Others are inferred
  user_types: {}
  events_path: null     # user, item[, time][, event]: browsed or saved; signals, and never targets
  columns: {}           # headers or positions, as in data.columns.user=Customer
  tags_columns: {}      # the same for each side table
  genome_columns: {}
  trust_columns: {}
  items_columns: {}
  users_columns: {}
  events_columns: {}
  layout: rows          # rows; lists, of a user and then their items; or matrix, with a column per item
  ordered: false        # true says that the order of the rows is real: it breaks ties, or stands for time
  target: null          # the kinds of event to predict, as in [buy]; null is all. The others are signals
  time_format: null     # a strptime pattern, or s, ms, us, ns or excel
  scale: null           # [lowest, highest]; a rating outside it is an error
  missing: null         # the value or values that mean unrated; their rows are dropped and counted
  drop_invalid: false   # drop and count unreadable rows, and those with no user, instead of stopping
  min_tags: null        # keep only the users with at least this many tags

trainer:                # options of lightning.Trainer; limits such as max_epochs apply to each stage
  accelerator: auto
  devices: 1
  num_nodes: 1
  max_epochs: null
  enable_progress_bar: true
  enable_checkpointing: true
  logger: true          # TensorBoard; or, as well, loggers by _target_
  callbacks: null       # Lightning callbacks, by _target_

seed: 0
init: null              # a run to start from; the fit is shorter, and keeps its coordinates
repeats: false          # learn, test and list the items that a user already has, too
objective: null         # what early stopping, tune and sweepers go by; null is val/rmse, or val/ndcg@10 for a click model
refit: true             # after testing, train on every row and save that model
output_dir: null        # null makes a new folder in runs/
resume: false           # go on from the checkpoints in output_dir
overwrite: false        # replace the run in output_dir
checkpoint_seconds: 60
tile_mb: null           # working memory per tile; null is 96 on a CPU and 1024 on a GPU
