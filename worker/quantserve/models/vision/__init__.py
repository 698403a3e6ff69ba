"""Vision towers, one folder each. The plan and the engine know them only as a `spec.VisionSpec`.

Only `layers.py` and each folder's `tower.py` import torch.
"""
