from pathlib import Path

import numpy as np
import timm
import torch

folder = str(Path(__file__).parent)
low, high, mean = np.array([[3.0, 0.0, 0.0, 0.0], [2995.0, 2997.0, 2999.0, 2996.0], [1524.31, 1554.34, 1521.66, 1481.55]])
stored = np.random.default_rng(0).uniform(min(low), max(high), (16, 16, 4))  # Your image as stored, with its bands last.
values = stored[..., [0, 1, 2, 3]]
values = np.where((abs(values) <= 1e30), values, mean)  # Treat a file's own no-data value so too.
levels = (255 * ((values - low) / (high - low)).clip(0, 1)).astype(np.float32)
model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
config = timm.data.resolve_model_data_config(model)
inputs = (torch.from_numpy(levels) / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
features = model.forward_features(inputs.permute(2, 0, 1)[None])
