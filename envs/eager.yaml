# to_static does nothing.
eager: true
compiler: none
