class Image:
    name = "data_0"
    shape = (1, 3, 8, 8)
    dtype = "float32"
    min_val = 0.0
    max_val = 1.0
