"""What marks a function's record in a run. The readers need this too, so it does not import Paddle."""

FUNCTION_KEY = "function:"  # starts the key of a program that stands for a whole `to_static` function
PARTLY_EAGER = "partly eager"  # on its last forward node: the call's programs do not hold all that it did
STOPPED = "stop_gradient"  # on the node of a gradient that eager mode would never compute
