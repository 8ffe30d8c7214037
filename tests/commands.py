"""Runs the command line: in this process, which spares importing torch again, or as a user does."""

import os
import subprocess
import sys

from doraserve.cli.main import parser


def run(*words):
    arguments = parser().parse_args([str(word) for word in words])
    arguments.run(arguments)


def spawn(*words, env=None, cwd=None, python=()):
    command = [sys.executable, *python, "-m", "doraserve", *map(str, words)]
    environment = os.environ | (env or {})
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)
