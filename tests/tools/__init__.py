"""tensorxfer-bench, the examples, the code in the docs, and the CUDA stand-ins themselves."""
