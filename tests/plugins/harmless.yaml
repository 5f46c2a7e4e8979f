compiler: harmless.py:compile_program
