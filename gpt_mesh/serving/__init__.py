"""OpenAI's protocol and a chat page, over the engine. Start reading at `app.py`. Needs the extra `serve`."""
