"""OpenAI's and Anthropic's HTTP APIs over one engine. Only `fakmodels serve` imports this package.

app       the routes, and the life of a request on its `connection`
protocol  the one form of a request, with other servers' `spellings`
parts     the one form of a reply
exchange  what an API does with the two: `completions`, `responses` with its `store`, and `messages`
worker    the engine's thread, which also scores prompts and computes `embeddings`
"""

from .access import Access
from .app import create_app
from .listening import bind, run

__all__ = ["Access", "bind", "create_app", "run"]
