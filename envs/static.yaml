# to_static, and no compiler. Compared with eager mode, it shows the faults of to_static itself.
compiler: none
base: eager
