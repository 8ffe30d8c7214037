"""The routes that OpenAI clients call."""
