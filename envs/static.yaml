# to_static, and no compiler.
compiler: none
base: eager
