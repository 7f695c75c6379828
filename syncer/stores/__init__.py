"""One narrow interface to disk, S3, SFTP and other fsspec filesystems."""
