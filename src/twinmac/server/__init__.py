"""The OpenAI API over HTTP. `serve.py` is the way in."""
