"""All that runs in the user's interpreter.

The package is loaded by path, under another name, where cinnbisect may not be installed. It
therefore uses relative imports, the standard library, NumPy and Paddle, on Python 3.9 and later.
"""
