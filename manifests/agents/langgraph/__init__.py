"""LangGraph's SQLite checkpointer."""
