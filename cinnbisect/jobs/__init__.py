"""The jobs: each is a function from a request to a result, and knows no command line."""
