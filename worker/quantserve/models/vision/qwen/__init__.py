"""The tower of Qwen2.5-VL, Qwen3-VL and Qwen3.5, which takes pictures at their own size, and M-RoPE."""
