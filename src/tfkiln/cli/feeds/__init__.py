"""What `--feed` and `--calibration` take: `FILE`, `NAME=FILE` or `NAME=VALUE`."""

from tfkiln.cli.feeds.words import feed_files, read_feed

__all__ = ["feed_files", "read_feed"]
