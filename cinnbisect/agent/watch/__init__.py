"""Check the results of each compiled call against the uncompiled program's, on the same inputs.

Two training runs drift apart, so their losses say nothing at step 5,000. Here both programs get the
same inputs, parameters, generator state and incoming gradients, so any difference is that call's own.
A difference that rounding does not explain is a *symptom*.
"""
