"""One narrow interface to disk, S3 and other fsspec filesystems."""
