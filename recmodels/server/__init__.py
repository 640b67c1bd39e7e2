"""Serves a saved model over HTTP. This package needs the extra `serve`."""
