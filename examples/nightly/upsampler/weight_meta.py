class Filters:
    name = "parameter_0"
    shape = (4, 3, 3, 3)
    dtype = "float32"
    min_val = -1.0
    max_val = 1.0
    mean = 0.0
    std = 0.5
