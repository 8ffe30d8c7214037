"""The command line. Only the commands that need torch import it."""
