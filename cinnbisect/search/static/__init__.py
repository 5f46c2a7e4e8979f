"""Reduce a fault of ``to_static`` itself.

Such a fault arises while Python is turned into a program, so no recorded program shows it. The reproducer is
therefore cut from the user's source: ``case`` builds it from the eager run's snapshot of a call, ``edits``
proposes smaller versions, and ``subject`` keeps those that still fail.
"""
