"""The OpenAI Agents SDK's SQLite sessions."""
