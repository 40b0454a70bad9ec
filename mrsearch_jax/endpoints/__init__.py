"""OpenAI's chat-completions route, from both ends: hosted models as agents and judges, and our agents served on it."""
