compiler: plant.py:compile_program
