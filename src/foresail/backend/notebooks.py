"""Whether the caller is a notebook or an interactive prompt."""

import sys


def _get_shell() -> object:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def is_notebook() -> bool:
    return hasattr(_get_shell(), "kernel")


def is_interactive() -> bool:
    return _get_shell() is not None or hasattr(sys, "ps1")
