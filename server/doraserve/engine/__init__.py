"""The step loop and its async face: text in, text out."""

from doraserve.engine.blocking import BlockingEngine
from doraserve.engine.engine import Engine
from doraserve.engine.request import Completion, Request
from doraserve.options import Options

__all__ = ["BlockingEngine", "Completion", "Engine", "Options", "Request"]
