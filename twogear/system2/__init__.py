"""The LLM planner."""
