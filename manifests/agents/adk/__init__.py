"""Google ADK: sessions in one of two SQLite schemas, and artifacts in files."""
