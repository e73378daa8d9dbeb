"""OpenAI's HTTP API over one engine. Only `fakmodels serve` imports this package."""

from .access import Access
from .app import create_app
from .listening import bind, run

__all__ = ["Access", "bind", "create_app", "run"]
