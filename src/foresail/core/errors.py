"""The two kinds of failure that users see."""

import difflib
import re
import sys
import traceback
from collections.abc import Callable, Iterable

from foresail.core.sb3_names import get_sb3_hint


class UsageError(ValueError):
    """The call was wrong. The command exits with status 2."""


class RunError(RuntimeError):
    """The run failed. The command exits with status 1."""


def escape_control_characters(text: str) -> str:
    """Replace each character that a terminal would interpret, except line feeds, by its escape."""
    pattern = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]"
    return re.sub(pattern, lambda match: ascii(match[0])[1:-1], text)


def run_with_exit_status(action: Callable[[], object]) -> int:
    """Call `action`, print its error if it raises one, and return the exit status."""
    try:
        action()
    except (UsageError, RunError) as error:
        print(escape_control_characters(f"foresail: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("foresail: interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED"):
            print(f"foresail: out of memory. {error}".partition("\n")[0], file=sys.stderr)
        else:
            traceback.print_exc()
        return 1
    return 0


def make_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """Return the error for a `name` that is not among `known`, with the closest match."""
    if kind.endswith(("option", "agent", "custom part")) and (hint := get_sb3_hint(name)):
        return UsageError(f"Unknown {kind} {name!r}.{hint}")
    names = list(known)
    matches = difflib.get_close_matches(str(name), names, n=1)
    suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
    is_short = len(names) <= 15 or (not matches and len(names) <= 80)
    listing = f" Choose from: {', '.join(names) or '(none)'}." if is_short else ""
    return UsageError(f"Unknown {kind} {name!r}.{suggestion}{listing}")
