"""Interrupts firmstep's Python at a chosen point, without a timer."""

import inspect
import itertools
import os
import sys
import traceback
import warnings


def _visit_points(action, visit):
    """Ctrl-C lands where a function is called or returns. `visit` is called at each such point."""

    def profile(frame, event, function):
        ours = frame.f_globals.get("__name__", "").startswith("firmstep")
        ours &= not frame.f_code.co_flags & inspect.CO_GENERATOR  # closing one swallows errors
        ours &= getattr(function, "__name__", "") != "__enter__"  # the interpreter's own business
        if ours and event in ("call", "c_return"):
            visit()

    try:
        sys.setprofile(profile)
        action()
    finally:
        sys.setprofile(None)


def count_points(action):
    points = itertools.count()
    _visit_points(action, lambda: next(points))
    return next(points)


def _ctrl_c():
    raise KeyboardInterrupt


def interrupt(action, at, stop=_ctrl_c):
    """Calls `stop` at the point with this number. False if `action` ends before that."""
    points = itertools.count()
    try:
        _visit_points(action, lambda: next(points) == at and stop())
    except KeyboardInterrupt:
        return True
    return False


def in_child(action):
    """Runs it after a fork. Gives 0 if it returned, or else 1 or minus a signal's number."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's, about forking with threads
        child = os.fork()
    if not child:
        try:
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
