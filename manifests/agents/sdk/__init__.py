"""The session stores of libraries: the OpenAI Agents SDK and LangGraph."""
