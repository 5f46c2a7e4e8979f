compiler: rounds.py:compile_program
