"""The SFTP backend."""
