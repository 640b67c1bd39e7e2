"""A trained model in use: ids, fallbacks, top-N lists, the saved format and export."""
