# Decomposition into primitive ops, which is the front end of CINN.
prim: true
compiler: none
base: static
