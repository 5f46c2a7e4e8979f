"""Check deployed models: a saved inference model, or those that a script runs in a Predictor."""
