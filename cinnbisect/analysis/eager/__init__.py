"""Compare a ``to_static`` run with an eager one, and name the source line at which they first differ.

The eager run has a graph with one node for each tensor that a statement made. The static run has Paddle's
programs. The two share no structure, so tensors are paired by their numbers. These words are used
throughout:

- result: what leaves the function. That is an output, the gradient of an argument or a parameter, or the
  new contents of an argument or a buffer.
- counterpart: the static run's tensor that is paired with an eager one. The two need not agree.
- unmatched: said of an eager tensor that agrees with nothing in the static run.
- culprit: the earliest unmatched tensor that a wrong result depends on. Its line is the finding.

``match_tensors`` searches the static run, ``compare_call`` pairs the tensors of one call, ``locate_line``
finds the culprit, and ``diff`` does this for whole runs. Whether a call is wrong is not decided here: the
agent's eager watch has done that, on identical inputs.
"""
