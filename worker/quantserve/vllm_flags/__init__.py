"""What becomes of the flags that vLLM has and quantserve does not: `table` lists them, and `carry` applies it."""
