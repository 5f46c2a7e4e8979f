"""Record a ``to_static`` function line by line, as eager mode runs it."""
