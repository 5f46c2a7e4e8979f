extends: prim
env: {FLAGS_prim_enable_dynamic: 1}
