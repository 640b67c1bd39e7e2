# The config of `recmodels train`. Override any key on the command line, as in seed=1 or data.path=FILE.
defaults:
  - _self_
  - optional defaults: run    # These two load the defaults that the Settings classes declare.
  - optional defaults/model@model: ${model}
  - model: svdpp        # Any preset in conf/model. Change its settings with model.NAME=VALUE.
  - exposure: auto      # The click model that orders a rating model's lists. auto is hybrid; none turns it off.
  - split: auto         # By time if the rows have times. Or random, temporal, user_temporal, last, kfold, none.
  - data: demo          # Generated data, or a MovieLens preset, which splits at random. data.path replaces it.
  - experiment: null    # One of the papers' studies, instead of a single run.

data:
  source: demo          # The built-in data that is used if there is no path. Choose it with data=NAME.
  path: null            # user, item[, rating][, time][, event]: a file, or a folder or glob of part files.
  test_path: null       # Test on this file, and train on all of data.path.
  tags_path: null       # user, item, tag[, time]
  genome_path: null     # item, tag, relevance
  trust_path: null      # user, trusted[, weight][, time]
  items_path: null      # item[, title][, attributes...]
  users_path: null      # user, attributes...
  item_attributes: null # The columns to use, as in [genres,year]. null uses all of them.
  user_attributes: null
  item_types: {}        # As in {dept: category}; or number, date, list or text. Other columns' are inferred.
  user_types: {}
  events_path: null     # user, item[, time][, event]: browsed or saved items. They are inputs, never targets.
  columns: {}           # Each role's header or position, as in data.columns.user=Customer.
  tags_columns: {}      # The same for each side table.
  genome_columns: {}
  trust_columns: {}
  items_columns: {}
  users_columns: {}
  events_columns: {}
  layout: rows          # rows; lists, with a user and then their items; or matrix, with a column per item.
  ordered: false        # true says that the order of the rows is real: it breaks ties, or stands for time.
  target: null          # The kinds of event to predict, as in [buy]. The others are inputs. null predicts all.
  time_format: null     # A strptime pattern, or s, ms, us, ns or excel.
  scale: null           # [lowest, highest]. A rating outside this range is an error.
  missing: null         # The value or values that mean unrated. Their rows are dropped and counted.
  drop_invalid: false   # Drop and count unreadable rows, and those with no user, instead of stopping.
  min_tags: null        # Keep only the users who have at least this many tags.

trainer:                # Options of lightning.Trainer. A limit such as max_epochs applies to each stage.
  accelerator: auto
  devices: 1
  num_nodes: 1
  max_epochs: null
  enable_progress_bar: true
  enable_checkpointing: true
  logger: true          # true logs to TensorBoard. Loggers given by _target_ are used beside it.
  callbacks: null       # Lightning callbacks, each given by its _target_.

seed: 0
init: null              # A run to start from. The fit is shorter, and its factors stay comparable with that run's.
repeats: false          # Also learn, test and list the items that a user already has.
objective: null         # What early stopping, tune and sweepers optimize. null is val/rmse, or val/ndcg@10 for clicks.
refit: true             # After testing, train on every row and save that model.
all_metrics: false      # Print every metric, and log each to TensorBoard as a scalar. metrics.json always has all.
output_dir: null        # null makes a new folder in runs/.
resume: false           # Continue from the checkpoints in output_dir.
overwrite: false        # Replace the run in output_dir.
checkpoint_seconds: 60  # The time between checkpoints.
tile_mb: null           # The working memory for one tile of a large computation. null is 96 on a CPU, 1024 on a GPU.
